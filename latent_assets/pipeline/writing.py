"""The last stage of a pass: rows go to the store, then the sample table, then the receipts."""

import logging
import time
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any, Self

from latent_assets.errors import DamagedStoreError, LatentAssetsError, ModelError
from latent_assets.models import Encoded
from latent_assets.pipeline.batching import Batch
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.inference import Engine, StartedBatch
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.texts import TextRows
from latent_assets.store import ColumnWriter, EarlierRows, SampleTable

logger = logging.getLogger(__name__)


class ShardWriter:
    """Writes one task's results. After a failure it drops the rest, so later shards go on."""

    def __init__(self, job: Job, task: Task, engine: Engine, started: float) -> None:
        self._job = job
        self._task = task
        self._engine = engine
        self._started = started
        self._precisions: dict[Output, set[str]] = defaultdict(set)
        self._earlier: dict[Output, EarlierRows] = {}
        self._failure: LatentAssetsError | None = None
        self._writers = {
            output: ColumnWriter(job.ledger, output.column, task.shard, job.recipe.compression)
            for output in task.outputs
        }
        self.computed: Counter[Output] = Counter()
        """The rows that were not carried over."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for writer in self._writers.values():
            writer.close()

    def write(self, started: StartedBatch) -> None:
        if self._failure:
            return
        self._earlier |= started.batch.earlier
        try:
            if isinstance(started.results, ModelError):
                raise started.results
            for output in started.batch.earlier:
                parts = [wait() for wait in started.results.get(output, [])]
                self._job.timings.add("model", sum(part.seconds for part in parts))
                with self._job.timings.timing("write"):
                    self._write_column(output, started.batch, parts)
        except (ModelError, DamagedStoreError) as error:
            self._failure = error
            self._task.failed.set()

    def commit(self, read: SampleTable | LatentAssetsError) -> SampleTable | LatentAssetsError:
        if self._failure or isinstance(read, LatentAssetsError):
            return self._failure or read
        try:
            self._write_texts(read)
        except (ModelError, DamagedStoreError) as error:
            return error
        self._job.lease.renew()
        with self._job.timings.timing("write" if self._writers else "read"):
            committed = self._job.ledger.tables(self._task.shard).commit(read)
        seconds = time.perf_counter() - self._started
        for output, writer in self._writers.items():
            provenance = self._provenance(output, len(read.keys), seconds)
            with self._job.timings.timing("write"):
                writer.commit(committed, provenance, self._job.lease)
        files = self._job.shards[self._task.shard].files
        if files and not read.keys and not read.rejects:
            logger.warning("%s holds no samples, so shard %s is empty.", files[0], self._task.shard)
        return read

    def _write_texts(self, table: SampleTable) -> None:
        writers = {o: writer for o, writer in self._writers.items() if o.column.is_of_captions}
        if writers:
            texts = TextRows(self._job, self._engine, self._task.shard, writers)
            texts.write(table)
            self._earlier |= texts.earlier
            self._precisions |= texts.precisions
            self.computed += texts.computed

    def _write_column(self, output: Output, batch: Batch, parts: list[Encoded]) -> None:
        """A bucket's rows go in the table's order, whether they are carried over or new."""
        writer, earlier = self._writers[output], batch.earlier[output]
        new = Encoded.joined(parts) if parts else None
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
                self._precisions[output].add(new.precision)
                start = stop
        self.computed[output] += start

    def _provenance(self, output: Output, rows: int, seconds: float) -> dict[str, Any]:
        inherited = self._earlier[output].provenances if output in self._earlier else []
        devices = [provenance["device"] for provenance in inherited]
        if output.model and self.computed[output]:
            devices.append(self._engine.device.name)
        precisions = [*self._precisions[output], *(p["precision"] for p in inherited)]
        return {
            "device": _joined(devices) or "none",
            "precision": _joined(precisions),
            "images_per_second": round(rows / seconds, 2),
            "carried_over": rows - self.computed[output],
        }


def _joined(lists: list[str]) -> str:
    return ", ".join(sorted({name for names in lists for name in names.split(", ") if name}))
