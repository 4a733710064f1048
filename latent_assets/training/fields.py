"""This module reads a store's columns for `LatentDataset`: images, audio clips and texts."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets import quantization
from latent_assets.store import Store
from latent_assets.training import shared_memory
from latent_assets.training.latents import LatentTransform
from latent_assets.training.noise import Randomness


def read_oriented(
    store: Store, column: str, rows: NDArray[np.int64], flipped: NDArray[np.bool_]
) -> NDArray[Any]:
    """Read a batch, with the flipped rows from the mirrored column. int8 becomes float16."""
    dtype = store.column(column).dtype
    batch = shared_memory.empty((len(rows), *store.stored_shape(column, int(rows[0]))), dtype)
    kind, slash, name = column.partition("/")
    for source, chosen in [(column, ~flipped), (f"{kind}_flip{slash}{name}", flipped)]:
        if chosen.any():
            store.read_into(source, rows[chosen], batch, np.flatnonzero(chosen))
    if dtype != quantization.DTYPE:
        return batch
    levels, scales = quantization.split(batch)
    values = shared_memory.empty(levels.shape, np.float16)
    for row, row_scales, out in zip(levels, scales, values, strict=True):
        torch.from_numpy(out).copy_(torch.from_numpy(row * row_scales))
    return values


def read_clip(
    store: Store,
    row: int,
    seconds: float,
    window: int | None,
    transform: LatentTransform,
    random: Randomness,
) -> dict[str, Any]:
    """Return the fields of a random window of one clip. A shorter clip is padded with zeros.

    `seconds` is the clip's length, or NaN if the store has not recorded it.
    """
    total = store.stored_shape("moments", row)[-1]
    length = window or total
    steps = min(total, length)
    start = int(random.integers(total - steps + 1)[0])
    moments = store.read_window("moments", row, start, start + steps)
    values = transform.apply(moments[None].copy(), random)[0]
    conventions = store.column("moments").conventions
    seconds_per_step = conventions["downsampling"] / conventions["sampling_rate"]
    return {
        transform.field: torch.from_numpy(np.pad(values, [(0, 0), (0, length - steps)])),
        "mask": torch.from_numpy(np.arange(length) < steps),
        "start_seconds": start * seconds_per_step,
        "total_seconds": total * seconds_per_step if math.isnan(seconds) else seconds,
    }


class TextReader:
    """A reader gives one text encoder's hidden states, and its pooled output if it has one."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self.name = store, name
        columns = {field: f"{field}/{name}" for field in ("text", "text_pooled")}
        self.columns = {field: c for field, c in columns.items() if c in store.columns}

    def read(self, row: int | None) -> dict[str, torch.Tensor]:
        """Return a row's text fields, or those of the empty caption if `row` is None."""
        if row is None:
            arrays = {field: array.copy() for field, array in self._empty_caption.items()}
        else:
            arrays = {field: self._store.read(c, [row])[0] for field, c in self.columns.items()}
        tensors = {field: torch.from_numpy(array) for field, array in arrays.items()}
        return tensors | {"text_mask": torch.ones(len(tensors["text"]), dtype=torch.bool)}

    @cached_property
    def _empty_caption(self) -> dict[str, NDArray[Any]]:
        return {field: self._store.read_empty(column) for field, column in self.columns.items()}
