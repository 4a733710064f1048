"""Finds the rows of one column of one shard in the arrays that its receipt names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.store.arrays import ArrayReader
from latent_assets.store.files import Files
from latent_assets.store.records import Column, Receipt


class ShardRows:
    def __init__(self, files: Files, column: Column, receipt: Receipt) -> None:
        self._sequence_axis = column.sequence_axis
        self._arrays = [ArrayReader(files, array) for array in receipt.arrays]
        self._array_of_row = np.array(receipt.array_of_row or [0] * receipt.rows, np.int32)
        self._lengths = np.array(receipt.lengths or [1] * receipt.rows, np.int32)
        self._stops = np.zeros(receipt.rows, np.int64)
        for number in range(len(self._arrays)):
            members = self._array_of_row == number
            self._stops[members] = np.cumsum(self._lengths[members])

    def read(self, row: int) -> NDArray[Any]:
        stop = int(self._stops[row])
        entries = self._arrays[int(self._array_of_row[row])].read(
            stop - int(self._lengths[row]), stop
        )
        if self._sequence_axis is None:
            return entries.squeeze(0)
        return np.moveaxis(entries, 0, self._sequence_axis)
