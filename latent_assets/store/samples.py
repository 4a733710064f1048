"""This part of `Store` tells what the sample tables say of each row, such as its key and captions.

A property reads the tables of all shards. A method that takes a row reads only that row's table.
"""

from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import StoreError, UnknownKeyError
from latent_assets.store.keys import KeyIndex, hint_for_unknown_key
from latent_assets.store.ledger import Ledger
from latent_assets.store.published import SnapshotReader
from latent_assets.store.records import SampleTable, Snapshot, file_of


class Clip(NamedTuple):
    """A clip is a part of a video. Its frames are counted at the recipe's `fps`."""

    file: str
    """The video, or the image, has this path below the source's root."""
    start: int
    frames: int


class SampleReader(SnapshotReader):
    """This base class of `Store` reads the sample tables."""

    def __init__(self, ledger: Ledger, version: int, snapshot: Snapshot, view: str | None) -> None:
        super().__init__(ledger, version, snapshot, view)
        self._latest_table: tuple[int, SampleTable] | None = None
        """The table that was last asked for a row is kept here, with its shard's number."""
        self._further_caption_starts: dict[int, NDArray[np.int32]] = {}
        """Each shard has the text row at which each sample's further captions begin."""

    @property
    def keys(self) -> list[str]:
        """Return each row's key, which is its path below the source's root."""
        return self._keys_and_labels[0]

    @property
    def labels(self) -> NDArray[np.int64]:
        """Return each row's label, or -1 where a sample has none."""
        return self._keys_and_labels[1]

    @cached_property
    def captions(self) -> list[str | None]:
        """Return each row's first caption, or None where a sample has none."""
        return [caption for table in self.tables() for caption in table.all_captions]

    @cached_property
    def rejects(self) -> dict[str, str]:
        """Return the reason for each input that was not stored, by key."""
        tables = (self.table(shard) for shard in self.snapshot.shards if shard.rejected)
        return {key: reason for table in tables for key, reason in table.rejects.items()}

    @cached_property
    def repeats(self) -> NDArray[np.int64]:
        """Return how often an epoch has each row, which is once unless the recipe has `repeats`."""
        repeats = np.ones(len(self), np.int64)
        for start, table in zip(self._starts[:-1], self.tables(), strict=True):
            repeats[start : start + len(table.repeats)] = table.repeats
        repeats.flags.writeable = False
        return repeats

    def index(self, key: str) -> int:
        """Return the row of a key. The first call reads all keys, and keeps 20 bytes for each.

        Args:
            key: The sample's path below the source's root, as in `keys`.

        Raises:
            UnknownKeyError: No row has this key. The error is a `KeyError`.

        Example:
            >>> store.index("3.png")
            3
        """
        if not isinstance(key, str):
            raise TypeError(f"a key is a string, such as 'n01/a.JPEG', not {key!r}")
        row = self._key_index.find(key)
        if row is None:
            raise UnknownKeyError(key, partial(self._explain_unknown_key, key))
        return row

    def captions_of(self, row: int) -> list[str]:
        """Return all captions of a row, in the order in which `read_text` numbers them.

        Args:
            row: The row. Only one shard's table is kept, so ascending rows are the quickest.

        Example:
            >>> counts = [len(store.captions_of(row)) for row in range(len(store))]
        """
        table, place = self._table_with(row)
        first = table.captions[place] if table.captions else None
        if first is None:
            return []
        return [first, *table.further_captions[place]] if table.further_captions else [first]

    def clip(self, row: int) -> Clip:
        """Return the file, the first frame and the length of a row of a store of videos.

        An image is a clip of one frame that starts at 0. Frames are counted at the recipe's `fps`.

        Args:
            row: The row. Only one shard's table is kept, so ascending rows are the quickest.

        Raises:
            StoreError: The store's recipe has no section `video`.
        """
        table, place = self._table_with(row)
        if not table.clip_frames:
            raise StoreError(f"{self.path} has no clips, because its recipe has no `video`.")
        key = table.keys[place]
        file = file_of(key)
        start = 0 if file == key else int(key[len(file) + 1 :])
        return Clip(file, start, table.clip_frames[place])

    def _table_with(self, row: int) -> tuple[SampleTable, int]:
        """Return the table that has this row, and the row's place in that table."""
        shard, place = self._locate(row)
        latest = self._latest_table  # Another thread may replace the attribute meanwhile.
        if latest is None or latest[0] != shard:
            latest = self._latest_table = shard, self.table(self.snapshot.shards[shard])
        return latest[1], place

    def _text_row(self, row: int, caption: int) -> tuple[int, int]:
        """Return the shard of one of a row's captions, and its place in `SampleTable.text_rows`."""
        shard, place = self._locate(row)
        if caption == 0:
            return shard, place
        if shard not in self._further_caption_starts:
            table = self.table(self.snapshot.shards[shard])
            counts = list(map(len, table.further_captions)) or [0] * len(table.keys)
            starts = np.cumsum([len(table.keys) + 1, *counts], dtype=np.int32)
            self._further_caption_starts[shard] = starts
        start, stop = self._further_caption_starts[shard][place : place + 2].tolist()
        if not 0 < caption <= stop - start:
            raise IndexError(f"row {row} has the captions 0 to {stop - start}, not {caption}")
        return shard, start + caption - 1

    @cached_property
    def _keys_and_labels(self) -> tuple[list[str], NDArray[np.int64]]:
        keys: list[str] = []
        labels = np.empty(len(self), np.int64)
        for table in self.tables():
            labels[len(keys) : len(keys) + len(table.keys)] = table.labels
            keys += table.keys
        labels.flags.writeable = False
        return keys, labels

    @cached_property
    def _bucket_sides(self) -> NDArray[np.int32]:
        """Return the height and the width of each row's bucket, as (rows, 2)."""
        tables = (table for table in self.tables() if table.frames)
        return np.concatenate([np.array(table.frames, np.int32)[:, 2:4].copy() for table in tables])

    @cached_property
    def _key_index(self) -> KeyIndex:
        return KeyIndex(self.tables(), len(self))

    def _explain_unknown_key(self, key: str) -> str:
        problem = f"{self.path} has no row with the key {key!r}."
        with suppress(StoreError, OSError):  # The store may be gone when the message is shown.
            hint = hint_for_unknown_key(key, self.tables(), len(self.snapshot.shards))
            return f"{problem} {hint}"
        return problem
