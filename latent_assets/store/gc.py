"""This module deletes superseded results and crash leftovers. It never deletes unknown files."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from latent_assets.errors import DamagedStoreError
from latent_assets.store.leases import EXPIRY_SECONDS, Lease, live_leases
from latent_assets.store.ledger import Ledger
from latent_assets.store.local_files import TEMPORARY_PREFIX
from latent_assets.store.nodes import METADATA
from latent_assets.store.records import Receipt

_ARRAY_NAME = re.compile(r"[0-9a-f]{16}-\d+")


@dataclass
class GcReport:
    """This report says what `gc` removed, or in a dry run would remove, and what it spared.

    Attributes:
        removed_files: The number of files removed.
        removed_bytes: The total size of those files.
        kept_snapshots: The versions of the snapshots that are kept, newest first.
        unpublished_bytes: The size of finished work that is kept for a later run to publish.
        running_writers: The number of active runs. Their columns are left alone.

    Example:
        >>> GcReport(12, 3_400_000, [3, 2])
        <GcReport: 12 files (3.4 MB) of garbage, snapshots [3, 2] kept>
    """

    removed_files: int = 0
    removed_bytes: int = 0
    kept_snapshots: list[int] = field(default_factory=list)
    unpublished_bytes: int = 0
    running_writers: int = 0

    def __repr__(self) -> str:
        from rich.filesize import decimal

        removed = f"{self.removed_files:,} files ({decimal(self.removed_bytes)})"
        return f"<GcReport: {removed} of garbage, snapshots {self.kept_snapshots} kept>"


def collect_garbage(
    ledger: Ledger, *, keep: int = 2, unpublished: bool = False, dry_run: bool = False
) -> GcReport:
    """Delete what the newest `keep` snapshots do not need. `unpublished` adds unpublished work."""
    ledger.require()
    files, lease = ledger.files, Lease(ledger.files, "gc")
    with nullcontext() if dry_run else lease:
        writers = live_leases(files, "writer", remove_dead=not dry_run)
        finder = _GarbageFinder(ledger, keep, unpublished)
        sizes: dict[str, int] = {}
        for name in list(finder.names(writers)):
            with suppress(DamagedStoreError):  # Another `gc` may have removed the file.
                sizes |= {file: files.size(file) for file in files.below(name)}
            if not dry_run:
                lease.renew()
                files.remove(name)
    spared = finder.kept_snapshots, finder.unpublished_bytes, len(writers)
    return GcReport(len(sizes), sum(sizes.values()), *spared)


class _GarbageFinder:
    """The finder lists the files and folders that neither a kept snapshot nor a later run needs."""

    def __init__(self, ledger: Ledger, keep: int, takes_unpublished: bool) -> None:
        self._ledger, self._takes_unpublished = ledger, takes_unpublished
        self._current_contents: dict[str, tuple[str, ...]] = {}
        self.unpublished_bytes = 0
        snapshots = dict(ledger.snapshots.usable())
        if published := ledger.published_version():
            # A damaged snapshot raises here, because the files that it needs are unknown.
            snapshots[published] = ledger.read_snapshot(published)
        self.kept_snapshots = sorted(snapshots, reverse=True)[: max(keep, 0)]
        # Both dictionaries map the path of a series to versions in that series.
        self._needed: dict[str, set[int]] = defaultdict(set)
        self._once_published: dict[str, set[int]] = defaultdict(set)
        for snapshot_version, snapshot in snapshots.items():
            for node, version, _ in ledger.records_of(snapshot):
                self._once_published[node].add(version)
                if snapshot_version in self.kept_snapshots:
                    self._needed[node].add(version)

    def names(self, writers: list[list[str]]) -> Iterator[str]:
        """Yield the garbage in an order that keeps the store valid if `gc` is interrupted."""
        yield from self._abandoned_temporaries()
        for column in self._ledger.column_nodes():
            if not any(column in leased for leased in writers):
                yield from self._in_column(column)
        # A writer may be reading any table, and deleting a snapshot could free its chosen version.
        if writers:
            return
        yield from self._old_tables()  # The loop above added the tables in use to `_needed`.
        # Snapshots go last, since only they tell a superseded receipt from an unpublished one.
        for version in self._ledger.snapshots.versions():
            if version not in self.kept_snapshots:
                yield from self._ledger.snapshots.parts(version)

    def _old_tables(self) -> Iterator[str]:
        for tables in map(self._ledger.tables, self._ledger.shards_below("samples")):
            newest = tables.newest()
            for version in tables.numbered_folders():
                if newest and version < newest.version and version not in self._needed[tables.node]:
                    yield from tables.parts(version)

    def _abandoned_temporaries(self) -> Iterator[str]:
        for name in self._ledger.files.below(""):
            if name.rpartition("/")[2].startswith(TEMPORARY_PREFIX):
                with suppress(FileNotFoundError):
                    if time.time() - self._ledger.files.modified(name) > EXPIRY_SECONDS:
                        yield name

    def _in_column(self, column: str) -> Iterator[str]:
        """Yield the garbage in a column's shards, and the groups that would be left empty."""
        left = set(self._ledger.files.children(column))
        for shard in self._ledger.shards_below(column):
            names = list(self._in_shard(column, shard))
            yield from names
            node = f"{column}/{shard}"
            children = {f"{node}/{child}" for child in self._ledger.files.children(node)}
            if children - set(names) <= {f"{node}/{METADATA}"}:
                left.remove(shard)
                yield node
        if left <= {METADATA}:
            yield column

    def _in_shard(self, column: str, shard: str) -> Iterator[str]:
        series = self._ledger.receipts_below(column, shard)
        needed, published = self._needed[series.node], self._once_published[series.node]
        try:
            kept = {version: series.read(version) for version in needed & {*series.versions()}}
        except DamagedStoreError:
            return  # The damaged receipt's arrays are unknown, and a reader may still use them.
        for rank, (version, receipt) in enumerate(series.usable()):
            if version not in published and self._awaits_publishing(shard, receipt, rank == 0):
                kept[version] = receipt
                self._needed[self._ledger.tables(shard).node].add(receipt.table)
                self.unpublished_bytes += receipt.stored_bytes
        for version in set(series.numbered_folders()) - kept.keys():
            yield from series.parts(version)
        if not needed <= kept.keys():
            return  # A lost receipt's arrays are unknown as well.
        arrays = {array.path for receipt in kept.values() for array in receipt.arrays}
        for name in self._ledger.files.children(series.node):
            if _ARRAY_NAME.fullmatch(name) and f"{series.node}/{name}" not in arrays:
                yield f"{series.node}/{name}"

    def _awaits_publishing(self, shard: str, receipt: Receipt, is_newest: bool) -> bool:
        """Tell whether a run could publish this receipt, or would carry its rows over."""
        if shard not in self._current_contents:
            table = self._ledger.tables(shard).newest()
            contents = tuple(table.record.contents.values()) if table else ()
            self._current_contents[shard] = contents
        is_useful = is_newest or receipt.content in self._current_contents[shard]
        return is_useful and not self._takes_unpublished
