"""A batch's rows from the store: each in its own orientation, or its own window of time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets import quantization
from latent_assets.store import Store
from latent_assets.training import buffers
from latent_assets.training.noise import Randomness


class Clip(NamedTuple):
    moments: NDArray[Any]
    start: int
    total: int
    """Both count steps."""


def read_oriented(
    store: Store, column: str, rows: NDArray[np.int64], flipped: NDArray[np.bool_]
) -> NDArray[Any]:
    """In the stored type, or in float16 if that is int8."""
    dtype = store.column(column).dtype
    batch = buffers.empty((len(rows), *store.stored_shape(column, int(rows[0]))), dtype)
    kind, slash, name = column.partition("/")
    for source, chosen in [(column, ~flipped), (f"{kind}_flip{slash}{name}", flipped)]:
        if chosen.any():
            store.read_into(source, rows[chosen], batch, np.flatnonzero(chosen))
    if dtype != quantization.DTYPE:
        return batch
    levels, scales = quantization.split(batch)
    values = buffers.empty(levels.shape, np.float16)
    for row, row_scales, out in zip(levels, scales, values, strict=True):
        torch.from_numpy(out).copy_(torch.from_numpy(row * row_scales))
    return values


def read_clips(
    store: Store, rows: NDArray[np.int64], window: int | None, random: Randomness
) -> Iterator[Clip]:
    """Only a window's chunks are read. A clip that is shorter than the window comes whole."""
    totals = np.array([store.stored_shape("moments", row)[-1] for row in rows.tolist()])
    lengths = np.minimum(totals, window or totals)
    starts = random.below(totals - lengths + 1)
    for row, start, length, total in np.stack([rows, starts, lengths, totals], 1).tolist():
        moments = store.read_window("moments", row, start, start + length)
        yield Clip(moments.copy(), start, total)
