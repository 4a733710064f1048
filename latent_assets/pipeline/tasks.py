"""Compares a shard with the store, to find what a pass has to do for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.reports import ColumnReport, ShardReport
from latent_assets.sources import Stamp
from latent_assets.store import SampleTable


@dataclass(frozen=True, eq=False)
class Task:
    """One reading of a shard. It always yields a sample table, and may fill columns too."""

    shard: str
    stamp: Stamp
    outputs: list[Output]
    is_recheck: bool = False
    """Whether it only finds out if files that look changed really have."""


def assess(job: Job, shard: str, wanted: Sequence[Output]) -> Task | ShardReport:
    """What the shard needs next, or its report if it needs nothing."""
    stamp = job.source(shard).stamp()
    if not job.ledger.tables(shard).versions():
        return Task(shard, stamp, list(wanted))
    recheck = Task(shard, stamp, [], is_recheck=True)
    table = job.current_table(shard, stamp)
    if table is None or not _verdicts_stand(job, table.record):
        return recheck
    return conclude(job, recheck, table.record, wanted)


def conclude(
    job: Job, done: Task, table: SampleTable, wanted: Sequence[Output]
) -> Task | ShardReport:
    """What the shard still needs, now that `done` is done and has found `table`."""
    columns, missing = [], []
    for output in wanted:
        if receipt := job.ledger.find_receipt(output.column, done.shard, table.content):
            encoded = len(table.keys) if output.model and output in done.outputs else 0
            columns.append(ColumnReport(output, receipt.record, encoded))
        else:
            missing.append(output)
    if missing:
        return Task(done.shard, done.stamp, missing)
    return ShardReport(done.shard, table, done.stamp.source_bytes, columns)


def _verdicts_stand(job: Job, table: SampleTable) -> bool:
    if table.decode != job.loader.criteria:
        return False
    return not table.rejects or table.decoders == job.loader.decoders()
