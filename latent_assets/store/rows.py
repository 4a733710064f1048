"""Finds the rows of one column of one shard in the arrays that its receipt names."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.store.array_reader import ArrayReader
from latent_assets.store.files import Files
from latent_assets.store.records import Column, Receipt


class ShardRows:
    def __init__(self, files: Files, column: Column, receipt: Receipt) -> None:
        self._sequence_axis = column.sequence_axis
        self._arrays = [ArrayReader(files, array) for array in receipt.arrays]
        self.samples = receipt.rows
        """The extra rows follow those of the samples."""
        self._array_of_row = _per_row(receipt.array_of_row, 0, receipt.rows + receipt.extra_rows)
        self._lengths = _per_row(receipt.lengths, 1, receipt.rows + receipt.extra_rows)

    @property
    def is_sequence(self) -> bool:
        return self._sequence_axis is not None

    def arrays_with_rows(self) -> Iterator[tuple[ArrayReader, NDArray[np.int64]]]:
        for number, array in enumerate(self._arrays):
            yield array, np.flatnonzero(self._array_of_row == number)

    def shape(self, row: int) -> tuple[int, ...]:
        shape = self._arrays[self._array_of_row[row]].record.shape[1:]
        if self._sequence_axis is not None:
            shape.insert(self._sequence_axis, int(self._lengths[row]))
        return tuple(shape)

    def read(self, row: int, window: range | None = None) -> NDArray[Any]:
        """`window` is a part of a sequence."""
        start, window = int(self._starts[row]), window or range(self._lengths[row])
        array: ArrayReader = self._arrays[self._array_of_row[row]]
        entries = array.read(start + window.start, start + window.stop)
        if self._sequence_axis is None:
            return entries.squeeze(0)
        return np.moveaxis(entries, 0, self._sequence_axis)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        starts = np.zeros(len(self._lengths), np.int64)
        for _, rows in self.arrays_with_rows():
            starts[rows] = np.cumsum(self._lengths[rows]) - self._lengths[rows]
        return starts


def _per_row(listed: list[int] | None, usual: int, rows: int) -> NDArray[np.int32]:
    """It takes no memory in the usual case."""
    return np.array(listed, np.int32) if listed else np.broadcast_to(np.int32(usual), rows)
