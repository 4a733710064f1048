"""These checks look at a shard that a run has finished. Each yields the faults that it finds."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import ShardReport
from latent_assets.pipeline.tallies import count_inputs
from latent_assets.quantization import as_values
from latent_assets.sources import KINDS
from latent_assets.store import Receipt, SampleTable, ShardRows

ROWS_READ_BACK = 3
_KEYS_SHOWN = 3


def unaccounted_samples(prepared: PreparedRecipe, report: ShardReport) -> Iterator[str]:
    """Check that each input is stored or rejected once. An archive is judged by its stamp."""
    table, planned = report.table, prepared.shards[report.shard]
    found = Counter([*table.keys, *table.rejects])
    files = {*table.files, *table.rejects}
    if repeated := [key for key, count in found.items() if count > 1]:
        yield f"{abridge(repeated)} counted twice"
    if not KINDS[planned.kind].is_archive and (odd := files ^ set(planned.files)):
        yield f"{abridge(sorted(odd))} in only one of the source and the store"
    elif not table.stamp:
        yield "its files changed while they were read"


def misaligned_columns(prepared: PreparedRecipe, report: ShardReport) -> Iterator[str]:
    """Check that each column has the table's rows. Columns that were never written are skipped."""
    at_hand = {column.producer: column.receipt for column in report.columns}
    table, rows = report.table, len(report.table.keys)
    for producer in prepared.producers:
        column, receipt = producer.column, at_hand.get(producer)
        if not receipt and (found := prepared.receipt(producer, report.shard, report.table)):
            receipt = found.record
        if receipt and not _holds(receipt, rows):
            yield f"{column.name} does not have its {rows:,} rows"
        if not receipt and prepared.ledger.receipts(column, report.shard).newest():
            earlier = prepared.earlier_rows(producer, report.shard)
            hashes = table.hashes_for(column)
            changed = [k for k, row in zip(table.keys, hashes, strict=True) if row not in earlier]
            names = f" ({abridge(changed, _KEYS_SHOWN)})" if changed else ""
            yield f"{column.name} is of files that have changed since{names}"


def values_not_finite(
    prepared: PreparedRecipe, report: ShardReport, stage: str, reads: bool
) -> Iterator[str]:
    """Check that the sums over all values are finite. With `reads`, also read back a few rows."""
    for producer, receipt, _ in report.of_stage(stage):
        name, sums = producer.column.name, receipt.sums
        if sums and not all(map(math.isfinite, [*sums.mean, *sums.squared_deviations])):
            yield f"the sums of {name} are not finite"
        stored = ShardRows(prepared.ledger.files, producer.column, receipt)
        for row in spread(receipt.rows, ROWS_READ_BACK if reads else 0):
            try:
                if not np.isfinite(as_values(stored.read(row))).all():
                    yield f"{name} is not finite for {report.table.keys[row]}"
            except DamagedStoreError as damage:
                yield f"{damage}; `latent-assets verify --repair` marks it for the next run"
                break


class RejectCount:
    """This class holds the whole store's share of rejects against `max_rejected`."""

    def __init__(self, prepared: PreparedRecipe) -> None:
        self._prepared = prepared
        self._inputs: dict[str, int] = {}
        self._rejected = 0
        self._examples: list[tuple[str, str]] = []

    def add(self, shard: str, table: SampleTable) -> None:
        if shard not in self._inputs:
            self._inputs[shard] = count_inputs(table)
            self._rejected += len(table.rejects)
            self._examples += islice(table.rejects.items(), _KEYS_SHOWN)

    def judge(self) -> tuple[float, list[str]]:
        """Return the share, and the fault if it is too high. Unread shards count as sound."""
        prepared, ledger = self._prepared, self._prepared.ledger
        others = [shard for shard in prepared.shards if shard not in self._inputs]
        tables = ledger.files.map(lambda shard: ledger.tables(shard).newest(), others)
        for shard, newest in zip(others, tables, strict=True):
            if newest:
                self.add(shard, newest.record)
        inputs = sum(self._inputs.values())
        usual = round(inputs / (len(self._inputs) or 1))
        for shard, planned in prepared.shards.items():
            if shard not in self._inputs:
                inputs += len(planned.files) * (usual if KINDS[planned.kind].is_archive else 1)
        share, limit = self._rejected / (inputs or 1), prepared.recipe.max_rejected
        if share <= limit:
            return share, []
        about = "" if len(self._inputs) == len(prepared.shards) else "about "
        examples = [f"{key} ({reason})" for key, reason in sorted(self._examples)[:_KEYS_SHOWN]]
        return share, [
            f"{self._rejected:,} of {about}{inputs:,} inputs ({share:.1%}) are rejected, but "
            f"max_rejected allows {limit * 100:g}%. Among them: {', '.join(examples)}"
        ]


def spread(length: int, count: int) -> list[int]:
    """Return up to `count` positions, evenly spaced from the first to the last."""
    return [round(place) for place in np.linspace(0, length - 1, min(count, length))]


def _holds(receipt: Receipt, rows: int) -> bool:
    entries = rows + receipt.extra_rows if receipt.lengths is None else sum(receipt.lengths)
    return receipt.rows == rows and sum(array.shape[0] for array in receipt.arrays) == entries
