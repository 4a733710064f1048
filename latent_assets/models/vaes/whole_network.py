"""The halves of an autoencoder that diffusers builds whole."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from latent_assets.models.contract import Description, Network
from latent_assets.models.decoder import Decoder
from latent_assets.models.keys import KeyMap
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes.kl_network import fed_with_pixels
from latent_assets.models.weights import building, load_strictly, read_weights
from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.recipe import VaeSettings

_ENCODING = ("encoder", "quant_conv")
_DECODING = ("decoder", "post_quant_conv")
# Wan 2.2's published config has it. It concerned the decoder's range, and diffusers has dropped it.
_RETIRED_KEY = "clip_output"


class _OnOneFrame(nn.Module):
    """A causal 3D convolution, whose earlier taps would only meet padding: a third of the work."""

    def __init__(self, causal: Any) -> None:
        super().__init__()
        weight = causal.weight[:, :, -1].clone()
        padding = causal._padding[2], causal._padding[0]
        self.flat = nn.Conv2d(1, 1, weight.shape[2:], causal.stride[1:], padding, device="meta")
        self.flat.weight, self.flat.bias = nn.Parameter(weight, requires_grad=False), causal.bias

    def forward(self, frames: Tensor, earlier_frames: None = None) -> Tensor:
        output: Tensor = self.flat(frames.squeeze(2))
        return output.unsqueeze(2)


class _Stills(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.patch = vae.config.get("patch_size") or 1
        self.encoder, self.quant_conv = vae.encoder, vae.quant_conv
        for name, layer in list(self.named_modules()):
            if isinstance(layer, nn.Conv3d):
                self.set_submodule(name, _OnOneFrame(layer))

    def forward(self, pixels: Tensor) -> Tensor:
        if self.patch > 1:  # Wan orders a patch by columns, and torch by rows
            pixels = nn.functional.pixel_unshuffle(pixels.mT, self.patch).mT
        moments: Tensor = self.quant_conv(self.encoder(pixels.unsqueeze(2)))
        return moments.squeeze(2)


class _WithoutNoise(nn.Module):
    """Latents as the moments of a posterior that has no width, so that all readers work on them."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        latents = self.encoder(pixels)
        return torch.cat([latents, torch.full_like(latents, LOG_VARIANCE_RANGE[0])], dim=1)


def load_encoder(files: ModelFiles, settings: VaeSettings, description: Description) -> Network:
    vae = _half_of(files, _ENCODING)
    is_video = description.conventions.get("single_frame")
    return fed_with_pixels(
        (_Stills(vae) if is_video else _WithoutNoise(vae.encoder)).eval(), settings
    )


def load_decoder(files: ModelFiles, settings: VaeSettings, description: Description) -> Decoder:
    vae = _half_of(files, _DECODING)
    vae.encoder = vae.quant_conv = nn.Identity()  # Layers without weights cannot change device.

    def decode(latents: Tensor) -> Any:
        if description.conventions.get("single_frame"):
            return vae.decode(latents.unsqueeze(2)).sample[:, :, 0]
        return vae.decode(latents).sample

    return Decoder(vae, settings.pixel_range, decode)


def _half_of(files: ModelFiles, parts: tuple[str, ...]) -> Any:
    """The whole model, of which only these parts have weights."""
    with building(files.name):
        # from_config would warn of a newer release's keys, and then build another model.
        arguments = {k: v for k, v in files.config.items() if k[:1] != "_" and k != _RETIRED_KEY}
        vae = getattr(diffusers, files.config["_class_name"])(**arguments)
    half = nn.ModuleDict({part: getattr(vae, part) for part in parts if hasattr(vae, part)})
    wanted = KeyMap(wanted="|".join(rf"{part}\." for part in parts))
    load_strictly(half, read_weights(files, wanted), files.name)
    return vae.eval()
