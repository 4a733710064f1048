"""This module runs the decoder half of any VAE, for previews and for `Codec`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True)
class Decoder:
    """A decoder turns unscaled latents into pixels in about [0, 1], or into a waveform."""

    module: torch.nn.Module
    pixel_range: tuple[float, float] = (0, 1)
    forward: Callable[[torch.Tensor], torch.Tensor] | None = None
    """If the module cannot simply be called on a batch, this function runs it."""

    def __call__(self, latents: NDArray[Any]) -> NDArray[Any]:
        """Decode one sample on the CPU, to (3, H, W), (3, F, H, W) or (channels, time)."""
        return np.asarray(self.decode_batch(torch.tensor(latents)[None])[0])

    @torch.inference_mode()
    def decode_batch(self, latents: torch.Tensor) -> torch.Tensor:
        """Decode a batch of latents or integer codes that is on the module's device."""
        widened = latents.float() if latents.is_floating_point() else latents.long()
        low, high = self.pixel_range
        return ((self.forward or self.module)(widened).float() - low) / (high - low)
