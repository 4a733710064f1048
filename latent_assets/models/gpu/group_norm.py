"""This module computes GroupNorm in two passes over memory, with bias and residual adds fused.

All tensors here are (B, H, W, C) and contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from latent_assets.models.gpu import kernels

# The chunk size is fixed, so an image's statistics do not depend on the batch.
_CHUNK_SIZE = 256
_SUM_TILE = {"rows": 16, "lanes": 128, "num_warps": 4}
_NORMALIZE_TILE = {"rows": 32, "lanes": 128, "num_warps": 4}
_MOMENTS_FOLDED_AT_ONCE = 2048


class Term(NamedTuple):
    """A term represents `values * gain + bias`, evaluated lazily by the kernel that reads it."""

    values: Tensor
    gain: float = 1.0
    bias: Tensor | None = None
    """The bias is (C,), or (B, C) if each image has its own."""


class Measured(NamedTuple):
    """These features carry the mean and the sum of squared deviations of each chunk of pixels."""

    term: Term
    moments: Tensor


class Deferred(NamedTuple):
    """These features are a sum of terms, optionally normalised, that is not yet materialised."""

    terms: Sequence[Term]
    affine: Tensor | None = None
    silu: bool = False


class Feed(NamedTuple):
    """A feed describes a layer's input: zero-padded, minus `centre`, times `gain`, in `dtype`."""

    dtype: torch.dtype
    gain: float = 1.0
    padding: tuple[int, int] = (0, 0)
    """These are the numbers of padding rows and columns before and after the features."""
    centre: Tensor | None = None
    """The centre is (B, C)."""


def measured(terms: Sequence[Term], dtype: torch.dtype) -> Measured:
    """Compute the statistics of the terms' sum. A sum of several is materialised in `dtype`."""
    values = terms[0].values
    images, height, width, channels = values.shape
    chunks = triton.cdiv(height * width, _CHUNK_SIZE)
    moments = values.new_empty((images, chunks, 2, channels), dtype=torch.float32)
    out = torch.empty_like(values, dtype=dtype) if len(terms) > 1 else None
    kernels.add_and_measure[chunks * triton.cdiv(channels, _SUM_TILE["lanes"]), images](
        _arguments(terms), out, moments, height * width, channels, _CHUNK_SIZE, **_SUM_TILE
    )
    return Measured(terms[0] if out is None else Term(out), moments)


def normalized(features: Measured, norm: torch.nn.GroupNorm, silu: bool = True) -> Deferred:
    _, height, width, _ = features.term.values.shape
    return Deferred([features.term], _scale_and_shift(features.moments, norm, height * width), silu)


def written(features: Deferred, feed: Feed) -> Tensor:
    values, tile = features.terms[0].values, _NORMALIZE_TILE
    images, height, width, channels = values.shape
    out, before = _with_padding_filled(values, feed), feed.padding[0]
    _, out_height, out_width, _ = out.shape
    programs = triton.cdiv(height * width, tile["rows"]) * triton.cdiv(channels, tile["lanes"])
    inputs = _arguments(features.terms), features.affine, feed.centre
    sizes = height * width, width, out_height * out_width, out_width, channels
    kernels.add_and_normalize[programs, images](
        *inputs, out[:, before:, before:], feed.gain, *sizes, features.silu, **tile
    )
    return out


def _with_padding_filled(values: Tensor, feed: Feed) -> Tensor:
    images, height, width, channels = values.shape
    before, after = feed.padding
    shape = images, before + height + after, before + width + after, channels
    out = values.new_empty(shape, dtype=feed.dtype)
    if before or after:
        zero = 0 if feed.centre is None else (feed.centre * -feed.gain)[:, None, None]
        out[:, :before] = out[:, before + height :] = zero
        out[:, :, :before] = out[:, :, before + width :] = zero
    return out


def _arguments(terms: Sequence[Term]) -> tuple[tuple[object, ...], ...]:
    """Convert terms to kernel arguments. A missing bias is omitted, as Triton cannot pass None."""
    return tuple(
        (values, gain, *(() if bias is None else (bias, bias.expand(len(values), -1).stride(0))))
        for values, gain, bias in terms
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
