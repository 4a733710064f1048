"""These functions turn stored values into those of a trainer's files, about as fast as disks write.

They use numpy alone, since importing torch takes longer than a fine-tuner's whole export.
"""

import math
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.store.normalization import Affine

BFLOAT16 = np.dtype("<u2")
"""numpy has no bfloat16, so an array of this type holds the bits of such numbers."""


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Return the values in float32. A table widens float16 four times as fast as `astype` does."""
    if values.dtype == np.float16:
        return _every_float16().take(values.view(np.uint16), mode="wrap")
    return values.astype(np.float32, copy=False)


def as_bfloat16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Round finite values to the nearest bfloat16, with ties to even, and return the bits."""
    if values.dtype == np.float16:
        return _every_float16_as_bfloat16().take(values.view(np.uint16), mode="wrap")
    bits = as_float32(values).view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(BFLOAT16)


class NormalizedBfloat16:
    """Calling this object normalises latents (C, ...) by an affine map, and gives bfloat16."""

    def __init__(self, scaling: Affine) -> None:
        self._scaling = scaling
        # Looking up each channel's result for a float16 takes one pass, and computing it eight.
        with np.errstate(invalid="ignore"):
            self._tables = as_bfloat16(scaling.apply(_every_float16()[None]))

    def __call__(self, latents: NDArray[Any]) -> NDArray[np.uint16]:
        if latents.dtype != np.float16:
            return as_bfloat16(self._scaling.apply(latents))
        bits = np.empty(latents.shape, BFLOAT16)
        for table, channel, result in zip(cycle(self._tables), latents.view(np.uint16), bits):
            table.take(channel, out=result, mode="wrap")
        return bits


def quick_draws(moments: NDArray[Any], random: np.random.Generator) -> NDArray[np.float32]:
    """Return one sample (N, C, ...) of each posterior that the moments (N, 2C, ...) describe."""
    widened, channels = as_float32(moments), moments.shape[1] // 2
    spread = widened[:, channels:].clip(*LOG_VARIANCE_RANGE)
    spread *= 0.5
    latents: NDArray[np.float32] = np.exp(spread, out=spread)
    latents *= _normal(random, latents.size).reshape(latents.shape)
    latents += widened[:, :channels]
    return latents


def _normal(random: np.random.Generator, size: int) -> NDArray[np.float32]:
    """Use Box and Muller's method, since `standard_normal` takes six times as long."""
    bits = random.bit_generator.random_raw(-(-size // 2)).view(np.uint32)
    radius, angle = values = bits.astype(np.float32).reshape(2, -1)
    radius += 1  # The logarithm needs a number in (0, 1].
    radius *= 2.0**-32
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= 2 * math.pi * 2.0**-32
    cosine = np.cos(angle)
    np.sin(angle, out=angle)
    angle *= radius
    radius *= cosine
    return values.ravel()[:size]


@cache
def _every_float16() -> NDArray[np.float32]:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@cache
def _every_float16_as_bfloat16() -> NDArray[np.uint16]:
    return as_bfloat16(_every_float16())
