"""The last stage of a pass: rows go to the store, then the sample table, then the receipts."""

import logging
import time
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any, Self

from latent_assets.errors import DamagedStoreError, LatentAssetsError, ModelError, SourceError
from latent_assets.models import EncodedBatch, Usage
from latent_assets.pipeline.batching import Batch
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.inference import ModelPool, StartedBatch
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.texts import StartedTexts, append_texts
from latent_assets.store import ColumnWriter, EarlierRows, SampleTable
from latent_assets.strictness import warn_or_refuse

logger = logging.getLogger(__name__)


class ShardWriter:
    """Writes one task's results. After a failure it drops the rest, so later shards go on."""

    def __init__(
        self, prepared: PreparedRecipe, task: Task, engine: ModelPool, started: float
    ) -> None:
        self._job = prepared
        self._task = task
        self._engine = engine
        self._started = started
        self._earlier: dict[Output, EarlierRows] = {}
        self._failure: LatentAssetsError | None = None
        self._writers = {
            output: ColumnWriter(
                prepared.ledger, output.column, task.shard, prepared.recipe.compression
            )
            for output in task.outputs
        }
        self.computed: Counter[Output] = Counter()
        """The rows that were not carried over."""
        self.usage: dict[Output, Usage] = defaultdict(Usage)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def write(self, started: StartedBatch | StartedTexts) -> None:
        if self._failure:
            return
        try:
            if isinstance(started, StartedBatch):
                self._write_batch(started)
            else:
                self._write_texts(started)
        except (ModelError, DamagedStoreError) as error:
            self._failure = error
            self._task.failed.set()

    def commit(self, read: SampleTable | LatentAssetsError) -> SampleTable | LatentAssetsError:
        if self._failure or isinstance(read, LatentAssetsError):
            return self._failure or read
        shard = self._task.shard
        if (files := self._job.shards[shard].files) and not read.keys and not read.rejects:
            try:
                doubt = f"{files[0]} holds no samples, so shard {shard} is empty."
                warn_or_refuse(doubt, strict=self._job.recipe.strict)
            except SourceError as refusal:
                return refusal
        self._job.lease.renew()
        tables = self._job.ledger.tables(shard)
        if not self._writers and (before := tables.newest()):
            _remark_on_renumbering(before.record, read)
        with self._job.timings.timing("write" if self._writers else "read"):
            committed = tables.commit(read)
        seconds = time.perf_counter() - self._started
        for output, writer in self._writers.items():
            provenance = self._provenance(output, len(read.keys), seconds)
            with self._job.timings.timing("write"):
                writer.commit(committed, provenance, self._job.lease)
        return read

    def _write_batch(self, started: StartedBatch) -> None:
        self._earlier |= started.batch.earlier
        if isinstance(started.results, ModelError):
            raise started.results
        for output in started.batch.earlier:
            parts = [wait() for wait in started.results.get(output, [])]
            self._job.timings.add("model", sum(part.seconds for part in parts))
            with self._job.timings.timing("write"):
                self._write_column(output, started.batch, parts)

    def _write_texts(self, started: StartedTexts) -> None:
        self._earlier |= started.earlier
        if isinstance(started.wait, ModelError):
            raise started.wait
        embeddings, usage, seconds = started.wait() if started.wait else ({}, Usage(), 0.0)
        self._job.timings.add("model", seconds)
        with self._job.timings.timing("write"):
            for output in started.earlier:
                writer = self._writers[output]
                self.computed[output] += append_texts(started, output, embeddings, writer)
                self.usage[output] = self.usage[output].merge(usage)

    def _write_column(self, output: Output, batch: Batch, parts: list[EncodedBatch]) -> None:
        """A bucket's rows go in the table's order, whether they are carried over or new."""
        writer, earlier = self._writers[output], batch.earlier[output]
        new = EncodedBatch.joined(parts) if parts else None
        rows, start = zip(batch.rows, batch.hashes, strict=True), 0
        for is_carried, run in groupby(rows, lambda row: row[1] in earlier):
            if is_carried:
                for place, content in run:
                    row = earlier.read(content)[None]
                    writer.append(row, output.description.statistics_of(row), [place])
            else:
                assert new
                stop = start + len(places := [place for place, _ in run])
                writer.append(new.values[start:stop], None if start else new.stats, places)
                start = stop
        self.computed[output] += start
        if new:
            self.usage[output] = self.usage[output].merge(new.usage)

    def _provenance(self, output: Output, rows: int, seconds: float) -> dict[str, Any]:
        inherited = self._earlier[output].provenances if output in self._earlier else []
        devices = [provenance["device"] for provenance in inherited]
        if output.model and self.computed[output]:
            devices.append(self._engine.device.name)
        precisions = [self.usage[output].precision, *(p["precision"] for p in inherited)]
        return {
            "device": _joined(devices) or "none",
            "precision": _joined(precisions),
            "images_per_second": round(rows / seconds, 2),
            "carried_over": rows - self.computed[output],
        }


def _remark_on_renumbering(before: SampleTable, after: SampleTable) -> None:
    is_renumbered = before.inodes and before.inodes != after.inodes and before.stamp == after.stamp
    if is_renumbered and before.says_the_same_as(after):
        logger.info(
            "Unchanged files were read again, because their inode numbers have changed. If the "
            "source's mount numbers them anew for every run, set `check_inodes: false`."
        )


def _joined(lists: list[str]) -> str:
    return ", ".join(sorted({name for names in lists for name in names.split(", ") if name}))
