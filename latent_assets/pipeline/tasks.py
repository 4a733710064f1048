"""Compares a shard with the store, to find what a pass has to do for it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import ColumnReport, ShardReport
from latent_assets.sources import KINDS, Stamp
from latent_assets.store import SampleTable


@dataclass(frozen=True, eq=False)
class Task:
    """One reading of a shard. It always yields a sample table, and may fill columns too."""

    shard: str
    source_bytes: int
    outputs: list[Output] = field(default_factory=list)
    """Empty if it only finds out what the files hold now."""
    rows: int | None = None
    """How many it expects. None for an archive that has not been read."""
    carried: dict[Output, int] = field(default_factory=dict)
    """How many of those each column has already."""
    rehash: bool = False
    """Whether to hash even the files that pass the quick check."""
    stamp: Stamp | None = None
    """The quick check that led to this task, which the reading starts from."""
    failed: threading.Event = field(default_factory=threading.Event)
    """Set by the stage that finds out, so that the earlier stages stop too."""

    def encodes(self, output: Output) -> bool:
        return self.carried.get(output, 0) != self.rows


def assess_all(
    prepared: PreparedRecipe, shards: Iterable[str], wanted: Sequence[Output], rehash: bool = False
) -> Iterator[Task | ShardReport]:
    return prepared.ledger.files.map(
        partial(assess, prepared, wanted=wanted, rehash=rehash), shards
    )


def assess(
    prepared: PreparedRecipe, shard: str, wanted: Sequence[Output], rehash: bool
) -> Task | ShardReport:
    """What the shard needs next, or its report if it needs nothing."""
    stamp = prepared.fresh_stamps[shard] = prepared.source(shard).stamp()
    step = _assess_stamped(prepared, shard, stamp, wanted, rehash)
    return replace(step, stamp=stamp) if isinstance(step, Task) else step


def _assess_stamped(
    prepared: PreparedRecipe, shard: str, stamp: Stamp, wanted: Sequence[Output], rehash: bool
) -> Task | ShardReport:
    current = None if rehash else prepared.current_table(shard, stamp)
    if current and (not current.record.rejects or current.record.decoders == prepared.decoders):
        return conclude(prepared, shard, stamp.source_bytes, current.record, wanted)

    tables = prepared.ledger.tables(shard).usable()
    if any(prepared.loader.accepts_what_passed(table.record.decode) for table in tables):
        return Task(shard, stamp.source_bytes, rehash=rehash)
    # Every sample has to be decoded, so that reading also fills the columns that have no rows yet.
    unstarted = [o for o in wanted if not prepared.ledger.receipts(o.column, shard).newest()]
    planned = prepared.shards[shard]
    rows = None if planned.files and KINDS[planned.kind].is_archive else len(planned.files)
    return Task(shard, stamp.source_bytes, unstarted, rows)


def conclude(
    prepared: PreparedRecipe,
    shard: str,
    source_bytes: int,
    table: SampleTable,
    wanted: Sequence[Output],
) -> Task | ShardReport:
    """What the shard still needs, given that it holds `table`."""
    columns, carried = [], {}
    for output in wanted:
        if receipt := prepared.receipt(output, shard, table):
            columns.append(ColumnReport(output, receipt.record))
        else:
            earlier = prepared.earlier_rows(output, shard)
            carried[output] = sum(content in earlier for content in table.hashes_for(output.column))
    if carried:
        return Task(shard, source_bytes, list(carried), len(table.keys), carried)
    return ShardReport(shard, table, source_bytes, columns)


def finished_shards(prepared: PreparedRecipe, shards: Iterable[str]) -> Iterator[ShardReport]:
    """Those whose sample table is current, each with the columns that it has."""

    def report(shard: str) -> ShardReport | None:
        stamp = prepared.source(shard).stamp()
        if not (table := prepared.current_table(shard, stamp)):
            return None
        found = ((o, prepared.receipt(o, shard, table.record)) for o in prepared.outputs)
        columns = [ColumnReport(output, receipt.record) for output, receipt in found if receipt]
        return ShardReport(shard, table.record, stamp.source_bytes, columns)

    return filter(None, prepared.ledger.files.map(report, shards))
