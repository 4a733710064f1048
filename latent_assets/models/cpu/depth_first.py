"""diffusers' encoder, which takes large images through its large levels one at a time.

A whole batch at full resolution would take a gigabyte, and none of it would stay in the cache.
"""

from typing import Any

import torch
from diffusers.models.autoencoders.vae import Encoder
from torch import Tensor, nn

from latent_assets.models.cpu.winograd import MIN_CHANNELS

_PIXELS_AT_ONCE = 256**2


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
