"""This module describes one published snapshot, and reads and checks the records that it names.

`Store` is built on this reader. `samples.py` adds what the sample tables say of each row,
and `reader.py` adds the columns' values.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import MAIN_VIEW, in_view
from latent_assets.errors import DamagedStoreError, StoreError, suggest
from latent_assets.statistics import ChannelStats
from latent_assets.store.cached_s3 import CachedS3Files
from latent_assets.store.ledger import Ledger, Series, version_node
from latent_assets.store.nodes import metadata_path
from latent_assets.store.records import Column, PublishedShard, Receipt, SampleTable, Snapshot

Rows = Sequence[int] | NDArray[np.integer]
_Record = TypeVar("_Record", SampleTable, Receipt)


class SnapshotReader:
    """This base class of `Store` knows a snapshot's columns and shards, and explains damage."""

    def __init__(self, ledger: Ledger, version: int, snapshot: Snapshot, view: str | None) -> None:
        self.path = ledger.path
        self.version = version
        self._view = view
        self._published = snapshot
        self.snapshot = self._published if view is None else self._published.of_view(view)
        self._ledger = ledger
        self._cached_files = ledger.files if isinstance(ledger.files, CachedS3Files) else None
        self._columns = {column.name: column for column in self.snapshot.columns}
        self._starts = [0, *accumulate(shard.rows for shard in self.snapshot.shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def columns(self) -> list[str]:
        """Return the names of the columns, such as `moments`, `features/NAME` and `text/NAME`."""
        return list(self._columns)

    @property
    def views(self) -> list[str]:
        """Return the names of the recipe's `views`. A store that shows one view has no others."""
        return list(self.snapshot.recipe.get("views", ()))

    @property
    def view_name(self) -> str:
        """Return the name of the view that `moments` stands for, which is empty for `image`."""
        return self._view or MAIN_VIEW

    @property
    def title(self) -> str:
        """Return the path, and the view if this store shows a further one, for messages."""
        return f"the view {self._view} of {self.path}" if self._view else str(self.path)

    @property
    def has_moments(self) -> bool:
        """Tell whether the store has a VAE's output, which it lacks under `vae: none`."""
        return "moments" in self._columns

    @property
    def moments_column(self) -> Column:
        """Return the description of the VAE's column. A store without a VAE raises `StoreError`."""
        if not self.has_moments:
            raise StoreError(
                f"{self.path} has no latents, because its recipe has `vae: none`. Name a VAE "
                "there and run it again, which encodes only the moments."
            )
        return self.column("moments")

    @property
    def feature_names(self) -> list[str]:
        """Return the NAME of each column `features/NAME`, in the recipe's order."""
        return self._names_below("features/")

    @property
    def text_names(self) -> list[str]:
        """Return the NAME of each column `text/NAME`, in the recipe's order."""
        return self._names_below("text/")

    @property
    def control_names(self) -> list[str]:
        """Return the NAME of each column `controls/NAME`, in the recipe's order."""
        return self._names_below("controls/")

    @property
    def classes(self) -> list[str]:
        """Return the names of the class folders, by label. The list is empty for other sources."""
        return self.snapshot.classes

    def column(self, name: str) -> Column:
        """Return the type, axes and conventions of the column `name`, which is one of `columns`."""
        if name not in self._columns:
            raise StoreError(f"{self.title} has no column {name!r}. {suggest(name, self._columns)}")
        return self._columns[name]

    def stats(self, name: str) -> ChannelStats:
        """Return statistics whose `mean` and `std` have a float64 for each channel.

        Args:
            name: `latents`, `features/NAME`, `controls/NAME`, `first_frame`, `text/NAME` or
                `text_pooled/NAME`. A view's statistics have names such as `views/large/latents`.
                Masks have no statistics.

        Example:
            >>> store.stats("latents").std.shape
            (4,)
        """
        known = self.snapshot.statistics
        if name not in known:
            raise StoreError(f"{self.title} has no statistics {name!r}. {suggest(name, known)}")
        return known[name].as_stats()

    def checked(self, rows: Rows) -> NDArray[np.int64]:
        """Check that `rows` are in the store, and return them as an array without negatives."""
        indices = np.asarray(rows)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(f"rows must be a flat sequence of integers, not {rows!r}")
        # A mixture makes this call for each store in each batch, so the usual case is one pass.
        if not indices.size or indices.astype(np.uint64).max() < self._starts[-1]:
            return indices.astype(np.int64)
        self._locate(int(indices.min()))
        self._locate(int(indices.max()))
        return indices.astype(np.int64) % len(self)

    def table(self, shard: PublishedShard) -> SampleTable:
        """Read the sample table of `shard`, which is one of `snapshot.shards`."""
        table = self._read_record(self._ledger.tables(shard.name), shard.table, shard)
        return table if self._view is None else table.of_view(self._view)

    def tables(self) -> Iterator[SampleTable]:
        """Yield the sample tables of all shards, in order."""
        return self._ledger.files.map(self.table, self.snapshot.shards)

    def receipt(self, column: Column, shard: PublishedShard) -> Receipt:
        """Read the receipt for `column` of `snapshot.columns` and `shard` of `snapshot.shards`."""
        version = shard.receipts[column.name]
        if self._view and not column.is_of_captions:
            column = column.model_copy(update={"name": in_view(self._view, column.name)})
        return self._read_record(self._ledger.receipts(column, shard.name), version, shard)

    def _names_below(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self._columns if name.startswith(prefix)]

    def _read_record(self, series: Series[_Record], version: int, shard: PublishedShard) -> _Record:
        with self._explaining_damage(shard):
            record = series.read(version)
            if not shard.describes(record):
                node = series.version_node(version)
                raise DamagedStoreError(f"the record {node} is not the one that was published")
        return record

    def _locate(self, row: int) -> tuple[int, int]:
        """Return the number of the row's shard, and the row's number within that shard."""
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is outside this store of {len(self):,} rows")
        row %= len(self)
        shard = bisect_right(self._starts, row) - 1
        return shard, row - self._starts[shard]

    @contextmanager
    def _explaining_damage(self, shard: PublishedShard) -> Iterator[None]:
        """Add the shard, the likely cause and the fix to a `DamagedStoreError`."""
        try:
            yield
        except DamagedStoreError as damage:
            self._forget_cached_records(shard)
            if self._was_replaced():
                raise DamagedStoreError(
                    f"{self.path} was replaced or removed after it was opened, so shard "
                    f"{shard.name} of snapshot {self.version} is gone. Open the store again."
                ) from None
            fix = "`latent-assets verify --repair` marks it for the next run to write again."
            if self._ledger.snapshots.next_version() > self.version + 1:
                fix = (
                    f"Snapshot {self.version} has been superseded, so `gc` may have removed it. "
                    "Open the store again."
                )
            raise DamagedStoreError(
                f"shard {shard.name} of {self.path} is damaged: {damage}. {fix}"
            ) from None

    def _forget_cached_records(self, shard: PublishedShard) -> None:
        """Drop a shard's cached records, which may date from the middle of the store's upload."""
        if self._cached_files:
            shards = [each for each in self._published.shards if each.name == shard.name]
            only_this_shard = self._published.model_copy(update={"shards": shards})
            for node, version, _ in self._ledger.records_of(only_this_shard):
                self._cached_files.forget_record(metadata_path(version_node(node, version)))

    def _was_replaced(self) -> bool:
        if (self._ledger.published_version() or 0) < self.version:
            return True
        with suppress(DamagedStoreError):
            return self._ledger.snapshots.read(self.version) != self._published
        return False
