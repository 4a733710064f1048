"""This module numbers a dataset's items, of which a row with repeats has several.

The first items are the store's rows, each once, so that item n is row n. The further repeats of all
rows follow them. Samplers and loaders see only items, and so need to know nothing of repeats.
"""

import numpy as np
from numpy.typing import NDArray

from latent_assets.hashing import digest_bytes


class Repeats:
    """This class maps a dataset's items to the rows of its store, and back.

    Args:
        rows: The number of the store's rows.
        counts: How often an epoch has each row, or None if it has every row once.
    """

    def __init__(self, rows: int, counts: NDArray[np.integer] | None) -> None:
        self._rows = self.items = rows
        self._starts: NDArray[np.int64] | None = None
        """Row n has the further items from `_starts[n]` up to `_starts[n + 1]`."""
        if counts is not None and (counts > 1).any():
            self._starts = np.cumsum(np.append(rows, np.maximum(counts - 1, 0)), dtype=np.int64)
            self.items = int(self._starts[-1])

    @property
    def digest(self) -> str | None:
        """Identify the counts. The digest is None if no row is repeated."""
        return None if self._starts is None else digest_bytes(self._starts.tobytes())

    def locate(self, item: int) -> tuple[int, int]:
        """Return the item's row, and the number of earlier items that have the same row."""
        if item < self._rows:
            return item, 0
        assert self._starts is not None
        row = int(self._starts.searchsorted(item, "right")) - 1
        return row, item - self._starts.item(row) + 1

    def rows_of(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._starts is None:
            return items
        return np.where(items < self._rows, items, self._starts.searchsorted(items, "right") - 1)

    def items_of(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return all items of these rows, and the place in `rows` that each item belongs to."""
        places = np.arange(len(rows))
        if self._starts is None:
            return rows, places
        counts = self._starts[rows + 1] - self._starts[rows]
        owners = np.repeat(places, counts)
        offsets = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        further = self._starts[rows[owners]] + offsets
        return np.concatenate([rows, further]), np.concatenate([places, owners])
