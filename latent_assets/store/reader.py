"""Reading a published snapshot."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import DamagedStoreError, StoreError, suggest
from latent_assets.statistics import ChannelStats
from latent_assets.store.ledger import Ledger
from latent_assets.store.records import Column, PublishedShard, Receipt, SampleTable
from latent_assets.store.rows import ShardRows


def open_store(path: str | os.PathLike[str]) -> "Store":
    """The newest published snapshot. Raises `StoreError` if there is none."""
    ledger = Ledger(Path(path).expanduser().absolute())
    ledger.require()
    if not (versions := ledger.snapshots.versions()):
        raise StoreError(
            f"{ledger.path} has no published snapshot yet. `latent-assets run` finishes it."
        )
    return Store(ledger, versions[-1])


class Store:
    """One snapshot, which stays the same while runs publish later ones."""

    def __init__(self, ledger: Ledger, version: int) -> None:
        self.path = ledger.path
        self.version = version
        self.snapshot = ledger.read_snapshot(version)
        self._ledger = ledger
        self._columns = {column.name: column for column in self.snapshot.columns}
        self._starts = np.cumsum([0, *(shard.rows for shard in self.snapshot.shards)])
        self._rows: dict[tuple[str, str], ShardRows] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    @property
    def feature_names(self) -> list[str]:
        """The NAME of each column `features/NAME`, in the recipe's order."""
        return [c.removeprefix("features/") for c in self._columns if c.startswith("features/")]

    @property
    def classes(self) -> list[str]:
        """The class folders' names, by label. Empty for other sources."""
        return self.snapshot.classes

    @property
    def keys(self) -> list[str]:
        return self._keys_and_labels[0]

    @property
    def labels(self) -> NDArray[np.int64]:
        """One per row; -1 where a sample has none."""
        return self._keys_and_labels[1]

    @cached_property
    def rejects(self) -> dict[str, str]:
        """The reason for each input that was not stored, by key."""
        tables = (self.table(shard) for shard in self.snapshot.shards if shard.rejected)
        return {key: reason for table in tables for key, reason in table.rejects.items()}

    def column(self, name: str) -> Column:
        if name not in self._columns:
            raise StoreError(f"{self.path} has no column {name!r}. {suggest(name, self._columns)}")
        return self._columns[name]

    def stats(self, name: str) -> ChannelStats:
        """Per-channel statistics of `latents` or of `features/NAME`."""
        known = self.snapshot.statistics
        if name not in known:
            raise StoreError(f"{self.path} has no statistics {name!r}. {suggest(name, known)}")
        return known[name].as_stats()

    def read(self, column: str, rows: Sequence[int] | NDArray[np.integer]) -> NDArray[Any]:
        """Rows of one shape, stacked in the order asked for, in the stored type."""
        described = self.column(column)
        indices = self._checked(rows)
        if not len(indices):
            return self.read(column, [0])[:0]
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        values = []
        for number, row in zip(numbers, indices - self._starts[numbers], strict=True):
            shard = self.snapshot.shards[number]
            with self._naming_damage(shard):
                values.append(self._shard_rows(described, shard).read(int(row)))
        if len(shapes := {value.shape for value in values}) > 1:
            raise StoreError(
                f"these rows of {column} have the shapes {sorted(shapes)}. "
                "Read each shape in a call of its own."
            )
        return np.stack(values)

    def table(self, shard: PublishedShard) -> SampleTable:
        with self._naming_damage(shard):
            table = self._ledger.tables(shard.name).read(shard.table)
            _check_content(table.content, shard, "the sample table")
        return table

    def receipt(self, column: Column, shard: PublishedShard) -> Receipt:
        with self._naming_damage(shard):
            return self._receipt(column, shard)

    @cached_property
    def _keys_and_labels(self) -> tuple[list[str], NDArray[np.int64]]:
        keys: list[str] = []
        labels = np.empty(len(self), np.int64)
        for shard in self.snapshot.shards:
            table = self.table(shard)
            labels[len(keys) : len(keys) + shard.rows] = table.labels
            keys += table.keys
        labels.flags.writeable = False
        return keys, labels

    def _checked(self, rows: Sequence[int] | NDArray[np.integer]) -> NDArray[np.int64]:
        indices = np.asarray(rows)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(f"rows must be a flat sequence of integers, not {rows!r}")
        outside = indices[(indices < -len(self)) | (indices >= len(self))]
        if outside.size:
            raise IndexError(f"row {outside[0]} is outside this store of {len(self):,} rows")
        return indices.astype(np.int64) % len(self)

    def _receipt(self, column: Column, shard: PublishedShard) -> Receipt:
        receipt = self._ledger.receipts(column, shard.name).read(shard.receipts[column.name])
        _check_content(receipt.content, shard, f"the receipt of {column.name}")
        return receipt

    def _shard_rows(self, column: Column, shard: PublishedShard) -> ShardRows:
        key = column.name, shard.name
        if key not in self._rows:
            self._rows[key] = ShardRows(self._ledger.files, column, self._receipt(column, shard))
        return self._rows[key]

    @contextmanager
    def _naming_damage(self, shard: PublishedShard) -> Iterator[None]:
        try:
            yield
        except DamagedStoreError as damage:
            fix = "`latent-assets verify --repair` marks it for the next run to write again."
            if self._ledger.snapshots.next_version() > self.version + 1:
                fix = (
                    f"Snapshot {self.version} has been superseded, so `gc` may have removed it. "
                    "Open the store again."
                )
            raise DamagedStoreError(
                f"shard {shard.name} of {self.path} is damaged: {damage}. {fix}"
            ) from None


def _check_content(content: str, shard: PublishedShard, holder: str) -> None:
    # A deleted record's number can be taken again, by a record of other rows.
    if content != shard.content:
        raise DamagedStoreError(f"{holder} is not the one that was published")
