"""The write stage stores a shard's rows, then its sample table, and last each column's receipt."""

import time
from collections import Counter, defaultdict
from importlib import import_module
from typing import Any

from latent_assets.errors import (
    DamagedStoreError,
    LatentAssetsError,
    ModelError,
    SourceError,
    get_logger,
)
from latent_assets.models import Usage
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import RecheckTask, Task, WriteTask
from latent_assets.pipeline.stages.infer import StartedBatch
from latent_assets.pipeline.stages.read import ShardEnd
from latent_assets.store import ColumnWriter, EarlierRows, SampleTable
from latent_assets.strictness import warn_or_refuse

logger = get_logger(__name__)


class ShardWriter:
    """A writer stores one task's results. A failure aborts that task, but no other."""

    def __init__(
        self, prepared: PreparedRecipe, task: Task, models: ModelPool, started: float
    ) -> None:
        self._prepared = prepared
        self._task = task
        self._models = models
        self._started = started
        self._earlier: dict[ColumnProducer, EarlierRows] = {}
        self._failure: LatentAssetsError | None = None
        ledger, compression = prepared.ledger, prepared.recipe.compression
        self._writers = {
            producer: ColumnWriter(ledger, producer.column, task.shard, compression)
            for producer in (task.producers if isinstance(task, WriteTask) else ())
        }
        if self._writers:
            # Import zarr now, so that the slow import overlaps with decoding and delays no commit.
            import_module("zarr")
        self.computed: Counter[str] = Counter()
        self.usage: dict[str, Usage] = defaultdict(Usage)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def write(self, started: StartedBatch) -> None:
        if self._failure:
            return
        self._earlier |= started.batch.earlier
        try:
            if isinstance(started.pending, ModelError):
                raise started.pending
            for producer, wait in started.pending.items():
                rows, name = wait(), producer.column.name
                self._prepared.timings.add("model", rows.seconds)
                with self._prepared.timings.timing("write"):
                    self.computed[name] += rows.append_to(self._writers[producer])
                self.usage[name] = self.usage[name].merge(rows.usage)
        except (ModelError, DamagedStoreError) as error:
            self._failure = error
            self._task.failed.set()

    def commit(self, table: ShardEnd) -> ShardEnd:
        """Commit the shard and return its table, unless reading or writing it has failed."""
        if self._failure or isinstance(table, LatentAssetsError):
            return self._failure or table
        prepared, shard = self._prepared, self._task.shard
        files = prepared.shards[shard].files
        if files and not (table.keys or table.rejects or prepared.origin.may_be_empty(files[0])):
            try:
                problem = f"{files[0]} holds no samples, so shard {shard} is empty."
                warn_or_refuse(problem, strict=prepared.recipe.strict)
            except SourceError as refusal:
                return refusal
        prepared.lease.renew()
        tables, is_recheck = prepared.ledger.tables(shard), isinstance(self._task, RecheckTask)
        if is_recheck and (before := tables.newest()):
            _remark_on_new_inodes(before.record, table)
        with prepared.timings.timing("read" if is_recheck else "write"):
            committed = tables.commit(table)
        seconds = time.perf_counter() - self._started
        for producer, writer in self._writers.items():
            further = sum(map(len, table.further_captions)) if producer.reads_captions else 0
            provenance = self._provenance(producer, len(table.keys) + further, seconds)
            with prepared.timings.timing("write"):
                writer.commit(committed, provenance, prepared.lease)
        return table

    def _provenance(self, producer: ColumnProducer, rows: int, seconds: float) -> dict[str, Any]:
        """Say how the column's rows were computed, including those that were carried over."""
        name = producer.column.name
        inherited = self._earlier[producer].provenances if producer in self._earlier else []
        devices = [provenance["device"] for provenance in inherited]
        if producer.runs_a_model and self.computed[name]:
            devices.append(self._models.device.name)
        precisions = [self.usage[name].precision, *(p["precision"] for p in inherited)]
        return {
            "device": _joined(devices) or "none",
            "precision": _joined(precisions),
            "images_per_second": round(rows / seconds, 2),
            "carried_over": rows - self.computed[name],
        }


def _remark_on_new_inodes(before: SampleTable, after: SampleTable) -> None:
    is_renumbered = before.inodes and before.inodes != after.inodes and before.stamp == after.stamp
    if is_renumbered and before.says_the_same_as(after):
        logger.info(
            "Unchanged files were read again, because their inode numbers have changed. If the "
            "source's mount numbers them anew for every run, set `check_inodes: false`."
        )


def _joined(lists: list[str]) -> str:
    return ", ".join(sorted({name for names in lists for name in names.split(", ") if name}))
