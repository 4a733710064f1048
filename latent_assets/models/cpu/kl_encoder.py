"""This module speeds up the encoder of an `AutoencoderKL` on a CPU.

The residual blocks use Winograd convolutions, with the normalisation fused into each band of rows.
The high-resolution levels run on about 256x256 pixels (at least one image) at a time, since a whole
batch would take a gigabyte and miss the CPU cache.
"""

import math
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Encoder
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional

from latent_assets.models.cpu.winograd import MIN_CHANNELS, Fill, WinogradConvolution

_PIXELS_PER_SUM = 256  # Longer float32 sums have a rounding bias on uniform images.
_SUMS_AT_ONCE = 16
_PIXELS_AT_ONCE = 256**2


def faster_residual(layer: Any) -> nn.Module | None:
    suits = (
        type(layer) is ResnetBlock2D
        and isinstance(layer.nonlinearity, torch.nn.SiLU)
        and not (layer.time_emb_proj or layer.up or layer.down)
        and layer.output_scale_factor == 1
        and all(map(WinogradConvolution.suits, (layer.conv1, layer.conv2)))
    )
    return _Residual(layer) if suits else None


def exact_norm(layer: nn.Module) -> nn.Module | None:
    """Make a GroupNorm's input contiguous, as torch's channels-last kernel can be 1e-4 off."""
    if not (isinstance(layer, torch.nn.GroupNorm) and layer.num_channels >= MIN_CHANNELS):
        return None
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return layer


class _Residual(nn.Module):
    """This block may overwrite its input in place, which is safe as the encoder never reuses it."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain = plain
        self._first, self._second = map(WinogradConvolution, (plain.conv1, plain.conv2))

    def forward(self, features: Tensor, temb: None = None) -> Tensor:
        plain = self.plain
        features = features.contiguous(memory_format=torch.channels_last)
        pixels = features.permute(0, 2, 3, 1)
        hidden = pixels.new_empty(*pixels.shape[:3], plain.conv1.out_channels)
        self._first(_activated(pixels, plain.norm1), hidden)
        out = plain.conv_shortcut(features) if plain.conv_shortcut else features
        self._second(_activated(hidden, plain.norm2), out.permute(0, 2, 3, 1), adds=True)
        return out


def _activated(pixels: Tensor, norm: torch.nn.GroupNorm) -> Fill:
    """Return a function that writes a band of (B, H, W, C) after the norm and SiLU."""
    means, variances = map(
        torch.stack, zip(*(_moments(image, norm.num_groups) for image in pixels), strict=True)
    )
    exact_scale = norm.weight * (variances + norm.eps).rsqrt()
    scale = exact_scale.float()[:, None, None]
    shift = (norm.bias - means * exact_scale).float()[:, None, None]

    def fill(images: slice, rows: slice, out: Tensor) -> None:
        torch.addcmul(shift[images], pixels[images, rows], scale[images], out=out)
        functional.silu(out, inplace=True)

    return fill


def _moments(image: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return for each channel of (H, W, C) its group's mean and variance, in float64."""
    height, width, channels = image.shape
    lanes = math.gcd(height * width, _SUMS_AT_ONCE)
    parts = image.reshape(-1, lanes * channels).split(_PIXELS_PER_SUM)  # type: ignore[no-untyped-call]
    # This operator computes each column's mean and variance several times faster than `var_mean`.
    found = [torch.stack(torch.batch_norm_update_stats(part, None, None, 0)) for part in parts]
    means, variances = torch.stack(found, 1).double().view(2, len(parts), lanes, groups, -1)
    shares = torch.tensor([len(part) for part in parts], dtype=torch.float64)
    shares /= shares.sum()
    mean = shares @ means.mean((1, 3))
    variance = shares @ (variances + (means - mean[:, None]) ** 2).mean((1, 3))
    return mean.repeat_interleave(means.shape[-1]), variance.repeat_interleave(means.shape[-1])


def depth_first(layer: Any) -> nn.Module | None:
    suits = type(layer) is Encoder and layer.conv_in.out_channels >= MIN_CHANNELS
    return _DepthFirst(layer) if suits else None


class _DepthFirst(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        *large, last = plain.down_blocks
        self.large_levels = nn.Sequential(plain.conv_in, *large)
        self.rest = nn.Sequential(
            last, plain.mid_block, plain.conv_norm_out, plain.conv_act, plain.conv_out
        )

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        parts = torch.split(pixels, max(_PIXELS_AT_ONCE // pixels[0, 0].numel(), 1))
        output: Tensor = self.rest(torch.cat([self.large_levels(part) for part in parts]))
        return output
