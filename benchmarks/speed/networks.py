"""This module builds the full architectures of diffusers and timm, with seeded weights."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional


class Vae(torch.nn.Module):
    """Stable Diffusion's VAE turns pixels in [0, 1] into moments."""

    class_name = "AutoencoderKL"

    def __init__(self, folder: Path) -> None:
        import diffusers

        super().__init__()
        self.vae = getattr(diffusers, self.class_name).from_pretrained(folder)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.vae.encode(pixels * 2 - 1).latent_dist.parameters

    @staticmethod
    def save_seeded(folder: Path) -> None:
        from diffusers import AutoencoderKL

        torch.manual_seed(0)
        AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        ).save_pretrained(folder)

    @staticmethod
    def scale_to_overflow(folder: Path) -> None:
        """Let the residual stream jump beyond float16 at the last downsampler, as SDXL's does."""
        path = folder / "diffusion_pytorch_model.safetensors"
        scaled = r"encoder\.(down_blocks\.2\.down|(down_blocks\.3|mid_block).*(conv2|to_out))"
        tensors = load_file(path)
        save_file({n: t * (2**18 if re.match(scaled, n) else 1) for n, t in tensors.items()}, path)


class Wan(Vae):
    """Wan 2.1's VAE turns clips (B, 3, F, H, W) in [0, 1] into moments."""

    class_name = "AutoencoderKLWan"

    @staticmethod
    def save_seeded(folder: Path) -> None:
        from diffusers import AutoencoderKLWan

        torch.manual_seed(0)
        AutoencoderKLWan().save_pretrained(folder)


class Dinov2(torch.nn.Module):
    """ViT-B/14 turns pixels in [0, 1] into patch tokens as REPA computes them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.vit = self._new_vit()
        self.vit.load_state_dict(load_file(folder / "model.safetensors"))
        self.mean = torch.nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = torch.nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        resized = functional.interpolate((pixels - self.mean) / self.std, 224, mode="bicubic")
        return self.vit.forward_features(resized)[:, 1:]

    @classmethod
    def save_seeded(cls, folder: Path) -> None:
        torch.manual_seed(0)
        folder.mkdir()
        save_file(cls._new_vit().state_dict(), folder / "model.safetensors")

    @staticmethod
    def _new_vit() -> torch.nn.Module:
        import timm

        # With timm's initial layer scale of 1e-5, no error in the blocks would show.
        return timm.create_model("vit_base_patch14_dinov2", img_size=224, init_values=1.0)
