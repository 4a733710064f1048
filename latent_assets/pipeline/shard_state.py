"""This module compares a shard's files with the store, and alone decides if a shard is current.

A shard that is not current gets a task. If its files look changed, a `RecheckTask` first finds out
what they hold now. A `WriteTask` then fills the columns that lack rows.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile
from typing import Self

from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import ColumnReport, ShardReport
from latent_assets.sources import KINDS, Stamp
from latent_assets.store import Receipt, SampleTable, Versioned


@dataclass(frozen=True, eq=False)
class Task:
    """A task is one reading of a shard, which starts from its stamp and ends in a sample table."""

    shard: str
    stamp: Stamp
    failed: threading.Event = field(default_factory=threading.Event, init=False)
    """The stage that fails sets this event, so that the earlier stages stop too."""


@dataclass(frozen=True, eq=False)
class RecheckTask(Task):
    """A recheck runs no model. It hashes the files that look changed, or all with `rehash`."""

    rehash: bool = False


@dataclass(frozen=True, eq=False)
class WriteTask(Task):
    """This task encodes the rows that its columns lack, and carries the other rows over."""

    producers: list[ColumnProducer]
    rows: int | None = None
    """The shard is expected to have this many rows. It is None for unread archives and videos."""
    carried: dict[ColumnProducer, int] = field(default_factory=dict)
    """Each column can carry over this many of its rows."""
    further_captions: int = 0
    """A text column has a row for each of these captions too, as far as they are known."""

    def encodes(self, producer: ColumnProducer) -> bool:
        further = self.further_captions if producer.reads_captions else 0
        return self.rows is None or self.carried.get(producer, 0) != self.rows + further


@dataclass(frozen=True)
class ShardState:
    """A shard's state says which wanted columns are up to date with its current files."""

    prepared: PreparedRecipe
    shard: str
    wanted: Sequence[ColumnProducer]
    stamp: Stamp
    table: SampleTable | None
    """The table is None if no sample table is known to describe the files."""
    table_version: int | None = None

    @classmethod
    def find(
        cls,
        prepared: PreparedRecipe,
        shard: str,
        wanted: Sequence[ColumnProducer],
        stamp: Stamp | None = None,
        on_any_mount: bool = False,
    ) -> Self:
        """Look the shard up in the store. Unless their `stamp` is given, its files are checked."""
        stamp = stamp or prepared.source(shard).stamp()
        find_table = _table_from_any_mount if on_any_mount else current_table
        version, table = find_table(prepared, shard, stamp) or (None, None)
        return cls(prepared, shard, wanted, stamp, table, version)

    @cached_property
    def receipts(self) -> dict[ColumnProducer, Versioned[Receipt]]:
        """Return the receipt of each wanted column that is whole for the rows of `table`."""
        if not self.table:
            return {}
        found = {p: self.prepared.receipt(p, self.shard, self.table) for p in self.wanted}
        return {producer: receipt for producer, receipt in found.items() if receipt}

    @property
    def is_current(self) -> bool:
        return self.table is not None and len(self.receipts) == len(self.wanted)

    def report(self) -> ShardReport:
        assert self.table
        columns = [ColumnReport(p, receipt.record) for p, receipt in self.receipts.items()]
        size = self.stamp.source_bytes
        return ShardReport(self.shard, self.table, size, columns, stamp=self.stamp)

    def next_step(self, rehash: bool = False) -> RecheckTask | WriteTask | ShardReport:
        """Return the task that the wanted columns need next, or the report if they need none."""
        prepared, shard, table = self.prepared, self.shard, self.table
        may_accept_more = table and table.rejects and table.decoders != prepared.decoder_versions
        if table and not (rehash or may_accept_more):
            return self.step_after_reading()
        earlier = prepared.ledger.tables(shard).usable()
        if any(prepared.loader.accepts_what_passed(table.decode) for _, table in earlier):
            return RecheckTask(shard, self.stamp, rehash)
        # Every sample must be decoded anyway, so fill the still empty columns in the same pass.
        empty = [p for p in self.wanted if not prepared.ledger.receipts(p.column, shard).newest()]
        if not empty:
            return RecheckTask(shard, self.stamp)
        planned = prepared.shards[shard]
        is_uncounted = planned.files and (KINDS[planned.kind].is_archive or prepared.recipe.video)
        return WriteTask(shard, self.stamp, empty, None if is_uncounted else len(planned.files))

    def step_after_reading(self) -> WriteTask | ShardReport:
        """Return the next step of a shard that is known to hold what `table` says."""
        assert self.table
        carried, rows = {}, len(self.table.keys)
        for producer in self.wanted:
            if producer not in self.receipts:
                earlier = self.prepared.earlier_rows(producer, self.shard)
                hashes = self.table.hashes_of(producer.column.input)
                # Every receipt of a text column has the empty caption, so that row is not counted.
                counted = hashes[:rows] + hashes[rows + 1 :]
                carried[producer] = sum(content in earlier for content in counted)
        if carried:
            further = sum(map(len, self.table.further_captions))
            return WriteTask(self.shard, self.stamp, list(carried), rows, carried, further)
        return self.report()


def current_table(
    prepared: PreparedRecipe, shard: str, stamp: Stamp
) -> Versioned[SampleTable] | None:
    """Return the newest sample table, if reading the files with this stamp would give it again."""
    tables = prepared.ledger.tables(shard).usable()
    newest = next(tables, None)
    if not newest or newest.record.decode != prepared.loader.criteria:
        return None
    # Runs with separate copies of the source commit equal tables that differ in their stamps.
    alike = takewhile(newest.record.says_the_same_as, (table.record for table in tables))
    compares_inodes = prepared.recipe.check_inodes and stamp.inodes
    is_of_these_files = any(
        table.stamp == stamp.digest and (table.inodes == stamp.inodes or not compares_inodes)
        for table in chain([newest.record], alike)
    )
    return newest if is_of_these_files else None


def _table_from_any_mount(
    prepared: PreparedRecipe, shard: str, stamp: Stamp
) -> Versioned[SampleTable] | None:
    """Return the current table, even if it was read through a mount with other inode numbers.

    The table is rejected if another table with this mount's stamp and inodes has different rows.
    That happens when a slow run read the files before two folders swapped their names.
    """
    newest = current_table(prepared, shard, stamp.without_inodes())
    if newest and prepared.recipe.check_inodes and stamp.inodes not in ("", newest.record.inodes):
        for _, table in prepared.ledger.tables(shard).usable():
            if (table.stamp, table.inodes) == (stamp.digest, stamp.inodes):
                return newest if table.has_the_rows_of(newest.record) else None
    return newest


def assess_all(
    prepared: PreparedRecipe,
    shards: Iterable[str],
    wanted: Sequence[ColumnProducer],
    rehash: bool = False,
    stamps: Mapping[str, Stamp] | None = None,
) -> Iterator[Task | ShardReport]:
    """Yield each shard's next step. `stamps` are those that the caller has just taken."""

    def assess(shard: str) -> Task | ShardReport:
        return ShardState.find(prepared, shard, wanted, (stamps or {}).get(shard)).next_step(rehash)

    return prepared.ledger.files.map(assess, shards)


def finished_shards(prepared: PreparedRecipe, shards: Iterable[str]) -> Iterator[ShardReport]:
    """Yield a report of each shard whose sample table is current, with the columns that it has."""

    def report(shard: str) -> ShardReport | None:
        state = ShardState.find(prepared, shard, prepared.producers)
        return state.report() if state.table else None

    return filter(None, prepared.ledger.files.map(report, shards))
