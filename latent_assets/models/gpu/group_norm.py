"""Group normalisation in two passes over memory, which also add biases and residuals.

All tensors here are (B, H, W, C) and contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from latent_assets.models.gpu import kernels

# The chunks do not depend on the batch, so neither do an image's statistics.
_CHUNK_SIZE = 256
_SUM_TILE = {"rows": 16, "lanes": 128, "num_warps": 4}
_NORMALIZE_TILE = {"rows": 32, "lanes": 128, "num_warps": 4}
_MOMENTS_FOLDED_AT_ONCE = 2048


class Term(NamedTuple):
    """A term stands for `values * gain + bias`, which is worked out by the kernel that reads it."""

    values: Tensor
    gain: float = 1.0
    bias: Tensor | None = None


class Feed(NamedTuple):
    """A layer wants its input in this type, and multiplied by this gain."""

    dtype: torch.dtype
    gain: float = 1.0


class Measured(NamedTuple):
    """These features come with the mean and deviations of each chunk of their pixels."""

    term: Term
    moments: Tensor


def measured(terms: Sequence[Term], dtype: torch.dtype) -> Measured:
    """Measure the sum of one or two terms. A sum of two is also written out, in `dtype`."""
    values = terms[0].values
    images, height, width, channels = values.shape
    chunks = triton.cdiv(height * width, _CHUNK_SIZE)
    moments = values.new_empty((images, chunks, 2, channels), dtype=torch.float32)
    out = torch.empty_like(values, dtype=dtype) if len(terms) > 1 else None
    _add(terms, out, 1.0, moments)
    return Measured(terms[0] if out is None else Term(out), moments)


def summed(terms: Sequence[Term], feed: Feed, padding: int = 0) -> Tensor:
    """Write out the sum of one or two terms, with rows and columns of zeros after it."""
    values = terms[0].values
    images, height, width, channels = values.shape
    out = values.new_empty((images, height + padding, width + padding, channels), dtype=feed.dtype)
    out[:, height:].zero_()
    out[:, :, width:].zero_()
    _add(terms, out, feed.gain, None)
    return out


def normalized(features: Measured, norm: torch.nn.GroupNorm, feed: Feed, silu: bool) -> Tensor:
    values = features.term.values
    images, height, width, channels = values.shape
    out, pixels = torch.empty_like(values, dtype=feed.dtype), height * width
    programs = triton.cdiv(pixels, _NORMALIZE_TILE["rows"]) * triton.cdiv(
        channels, _NORMALIZE_TILE["lanes"]
    )
    affine = _scale_and_shift(features.moments, norm, pixels)
    kernels.normalize[programs, images](
        *features.term, affine, out, feed.gain, pixels, channels, silu, **_NORMALIZE_TILE
    )
    return out


def _add(terms: Sequence[Term], out: Tensor | None, gain: float, moments: Tensor | None) -> None:
    first, second = terms if len(terms) > 1 else (terms[0], (None, 1.0, None))
    images, height, width, channels = first.values.shape
    _, out_height, out_width, _ = (first.values if out is None else out).shape
    programs = triton.cdiv(height * width, _CHUNK_SIZE) * triton.cdiv(channels, _SUM_TILE["lanes"])
    sizes = height * width, width, out_height * out_width, out_width, channels, _CHUNK_SIZE
    kernels.add_and_measure[programs, images](
        *first, *second, out, gain, moments, *sizes, **_SUM_TILE
    )


def _scale_and_shift(moments: Tensor, norm: torch.nn.GroupNorm, pixels: int) -> Tensor:
    images, _, _, channels = moments.shape
    affine, group_size = moments.new_empty((images, 2, channels)), channels // norm.num_groups
    lanes = triton.next_power_of_2(group_size)
    sizes = pixels, channels, group_size, _CHUNK_SIZE, max(_MOMENTS_FOLDED_AT_ONCE // lanes, 1)
    kernels.fold_into_groups[norm.num_groups, images](
        moments, norm.weight, norm.bias, norm.eps, affine, *sizes, lanes
    )
    return affine
