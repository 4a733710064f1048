"""This module runs the encoder or the decoder of a video VAE.

Each class cuts a clip into windows, groups or tiles in its own way, and that way is part of the
values. So diffusers' own `encode` and `decode` are called, and only single layers are replaced.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError
from latent_assets.models.contract import Network
from latent_assets.models.decoder import Decoder
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes.networks import DECODING, ENCODING, fed_with_pixels, load_half
from latent_assets.models.vaes.video import HUNYUAN_1_5
from latent_assets.models.vaes.wan_blocks import channels_last_block, winograd_block
from latent_assets.recipe import VaeSettings


class _VideoEncoder(nn.Module):
    """This layer turns clips (B, 3, F, H, W) into moments (B, 2C, f, h, w)."""

    def __init__(self, vae: nn.Module, conventions: Conventions) -> None:
        super().__init__()
        self.vae, self._conventions = vae, conventions

    def forward(self, clips: Tensor) -> Tensor:
        # Wan's class keeps activations on itself, where they would outlive a failed call.
        vae: Any = copy.copy(self.vae)
        moments: Tensor = vae.encode(clips.contiguous()).latent_dist.parameters
        self._check_shape(tuple(clips.shape[2:]), tuple(moments.shape[2:]))
        return moments

    def _check_shape(self, clip: tuple[int, ...], latents: tuple[int, ...]) -> None:
        """Refuse a config whose stated strides are not those of its layers or of its tiles."""
        time, space = self._conventions["temporal_downsampling"], self._conventions["downsampling"]
        frames, height, width = clip
        expected = 1 + (frames - 1) // time, height // space, width // space
        if latents != expected:
            raise ModelError(
                f"{self._conventions['model']} turns a clip of {clip} (frames, height, width) into "
                f"{latents}, but its config implies {expected}. Check the config and vae.tiling."
            )


def load_encoder(files: ModelFiles, settings: VaeSettings, conventions: Conventions) -> Network:
    vae = _load(files, ENCODING, settings)
    network = fed_with_pixels(_VideoEncoder(vae, conventions).eval(), settings)
    # Compiling the whole body would unroll the loops over time and tiles for each length.
    name = next(name for name, layer in network.body.named_modules() if layer is vae.encoder)
    return network._replace(
        compiled_part=name, cpu_substitutes=[winograd_block], gpu_substitutes=[channels_last_block]
    )


def load_decoder(files: ModelFiles, settings: VaeSettings, conventions: Conventions) -> Decoder:
    vae = _load(files, DECODING, settings)

    def decode(latents: Tensor) -> Tensor:
        # LTX's later decoders also remove noise, and the timestep 0 says that there is none.
        is_denoising = vae.config.get("timestep_conditioning")
        timesteps = [latents.new_zeros(len(latents))] if is_denoising else []
        clips: Tensor = copy.copy(vae).decode(latents, *timesteps).sample
        # From an even number of latent frames, CogVideoX decodes the first frame four times.
        frames = 1 + (latents.shape[2] - 1) * conventions["temporal_downsampling"]
        return clips[:, :, -frames:]

    return Decoder(vae, settings.pixel_range, decode)


def _load(files: ModelFiles, half: tuple[str, ...], settings: VaeSettings) -> Any:
    vae = load_half(files, half)
    if settings.tiling:
        vae.enable_tiling()
    if files.config["_class_name"] == HUNYUAN_1_5:
        vae.enable_slicing()  # The mask of this class's attention fits only a batch of one.
    return vae


class FrameByFrame(nn.Module):
    """This layer applies a network for images (B, C, H, W) to clips (B, C, F, H, W)."""

    def __init__(self, of_images: nn.Module) -> None:
        super().__init__()
        self.of_images = of_images

    def forward(self, clips: Tensor) -> Tensor:
        return torch.stack([self.of_images(frames) for frames in clips.unbind(2)], dim=2)
