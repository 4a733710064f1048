"""`gc`: removes superseded results and the debris of crashes, and nothing that it does not know."""

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from latent_assets.errors import DamagedStoreError
from latent_assets.store.files import TEMPORARY_PREFIX
from latent_assets.store.leases import EXPIRY_SECONDS, Lease, live_leases
from latent_assets.store.ledger import Ledger, column_node
from latent_assets.store.nodes import METADATA
from latent_assets.store.records import Receipt, Snapshot

_ARRAY_NAME = re.compile(r"[0-9a-f]{16}-\d+")


@dataclass
class GcReport:
    """What was removed, or in a dry run would be, and what was spared."""

    removed_files: int = 0
    removed_bytes: int = 0
    kept_snapshots: list[int] = field(default_factory=list)
    unpublished_bytes: int = 0
    """Finished work that no snapshot has yet, kept for the run that will publish it."""
    running_writers: int = 0


def collect_garbage(
    ledger: Ledger, *, keep: int = 2, unpublished: bool = False, dry_run: bool = False
) -> GcReport:
    """Keep the newest `keep` snapshots. With `unpublished`, unfinished runs lose their work too."""
    ledger.require()
    files, lease = ledger.files, Lease(ledger.files, "gc")
    with nullcontext() if dry_run else lease:
        writers = live_leases(files, "writer", remove_dead=not dry_run)
        garbage = _Garbage(ledger, keep, unpublished, writers)
        counted: dict[str, int] = {}
        for name in list(garbage.names()):
            with suppress(DamagedStoreError):  # another collection has taken it
                counted |= {file: files.size(file) for file in files.below(name)}
            if not dry_run:
                lease.renew()
                files.remove(name)
    garbage.report.removed_files, garbage.report.removed_bytes = len(counted), sum(counted.values())
    return garbage.report


class _Use(NamedTuple):
    """The versions that some snapshots name."""

    tables: set[tuple[str, int]]
    receipts: dict[tuple[str, str], set[int]]
    """By the column's group and the shard."""

    def add(self, snapshot: Snapshot) -> None:
        for shard in snapshot.shards:
            self.tables.add((shard.name, shard.table))
            for column in snapshot.columns:
                versions = self.receipts.setdefault((column_node(column), shard.name), set())
                versions.add(shard.receipts[column.name])


class _Garbage:
    def __init__(
        self, ledger: Ledger, keep: int, unpublished: bool, writers: list[list[str]]
    ) -> None:
        self._ledger = ledger
        self._takes_unpublished = unpublished
        self._busy_columns = {column for columns in writers for column in columns}
        self._needed, self._once_published = _Use(set(), {}), _Use(set(), {})
        self._current_contents: dict[str, tuple[str, ...]] = {}
        self.report = GcReport(running_writers=len(writers))

        snapshots = dict(ledger.snapshots.usable())
        if published := ledger.published_version():
            # If it is damaged, this raises, as its needs are unknown.
            snapshots[published] = ledger.read_snapshot(published)
        for version, snapshot in sorted(snapshots.items(), reverse=True):
            self._once_published.add(snapshot)
            if len(self.report.kept_snapshots) < keep:
                self.report.kept_snapshots.append(version)
                self._needed.add(snapshot)

    def names(self) -> Iterator[str]:
        """In an order that leaves a sound store wherever the removal stops."""
        yield from self._abandoned_temporaries()
        for column in self._ledger.column_nodes():
            if column not in self._busy_columns:
                yield from self._in_column(column)
        # A writer may be reading any table, or have chosen the number that a snapshot would free.
        if self.report.running_writers:
            return
        yield from self._old_tables()  # after the columns, whose unpublished receipts need theirs
        # Last, since only they tell a superseded receipt from one that awaits publishing.
        for version in self._ledger.snapshots.versions():
            if version not in self.report.kept_snapshots:
                yield from self._ledger.snapshots.parts(version)

    def _old_tables(self) -> Iterator[str]:
        for shard in self._ledger.shards_below("samples"):
            tables = self._ledger.tables(shard)
            newest = tables.newest()
            for version in tables.numbered_folders():
                is_old = newest and version < newest.version
                if is_old and (shard, version) not in self._needed.tables:
                    yield from tables.parts(version)

    def _abandoned_temporaries(self) -> Iterator[str]:
        for name in self._ledger.files.below(""):
            if name.rpartition("/")[2].startswith(TEMPORARY_PREFIX):
                with suppress(FileNotFoundError):
                    if time.time() - self._ledger.files.modified(name) > EXPIRY_SECONDS:
                        yield name

    def _in_column(self, column: str) -> Iterator[str]:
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
        needed = self._needed.receipts.get((column, shard), set())
        try:
            kept = {version: series.read(version) for version in needed & {*series.versions()}}
        except DamagedStoreError:
            return  # an open reader may have read it in time, and its arrays are unknown
        published = self._once_published.receipts.get((column, shard), set())
        for rank, (version, receipt) in enumerate(series.usable()):
            if version not in published and self._awaits_publishing(shard, receipt, rank == 0):
                kept[version] = receipt
                self._needed.tables.add((shard, receipt.table))
                self.report.unpublished_bytes += receipt.stored_bytes
        for version in set(series.numbered_folders()) - kept.keys():
            yield from series.parts(version)
        if not needed <= kept.keys():
            return
        arrays = {array.path for receipt in kept.values() for array in receipt.arrays}
        for name in self._ledger.files.children(f"{column}/{shard}"):
            if _ARRAY_NAME.fullmatch(name) and f"{column}/{shard}/{name}" not in arrays:
                yield f"{column}/{shard}/{name}"

    def _awaits_publishing(self, shard: str, receipt: Receipt, is_newest: bool) -> bool:
        """Whether a run could publish it as it is, or would carry its rows over."""
        if shard not in self._current_contents:
            table = self._ledger.tables(shard).newest()
            self._current_contents[shard] = (
                (table.record.content, table.record.caption_content) if table else ()
            )
        is_useful = is_newest or receipt.content in self._current_contents[shard]
        return is_useful and not self._takes_unpublished
