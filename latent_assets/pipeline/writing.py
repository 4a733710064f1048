"""The last stage of a pass: rows go to the store, then the sample table, then the receipts."""

import logging
import time
from collections import defaultdict
from typing import Self

from latent_assets.errors import LatentAssetsError, ModelError
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.inference import Engine, StartedBatch
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.tasks import Task
from latent_assets.store import ColumnWriter, SampleTable

logger = logging.getLogger(__name__)


class ShardWriter:
    """Writes one task's results. After a failure it drops the rest, so later shards go on."""

    def __init__(self, job: Job, task: Task, engine: Engine) -> None:
        self._job = job
        self._task = task
        self._engine = engine
        self._started = time.perf_counter()
        self._precisions: dict[Output, set[str]] = defaultdict(set)
        self._failure: ModelError | None = None
        self._writers = {
            output: ColumnWriter(job.ledger, output.column, task.shard, job.recipe.compression)
            for output in task.outputs
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for writer in self._writers.values():
            writer.close()

    def write(self, batch: StartedBatch) -> None:
        if self._failure:
            return
        try:
            for output, wait in batch.results.items():
                encoded = wait()
                self._writers[output].append(encoded.values, encoded.stats)
                self._precisions[output].add(encoded.precision)
        except ModelError as error:
            self._failure = error

    def commit(self, table: SampleTable) -> SampleTable | LatentAssetsError:
        if self._failure:
            return self._failure
        committed = self._job.ledger.tables(self._task.shard).commit(table)
        rate = len(table.keys) / (time.perf_counter() - self._started)
        for output, writer in self._writers.items():
            provenance = {
                "device": self._engine.device.name if output.model else "none",
                "precision": ", ".join(sorted(self._precisions[output])),
                "images_per_second": round(rate, 2),
            }
            writer.commit(committed, provenance)
        files = self._job.shards[self._task.shard].files
        if files and not table.keys and not table.rejects:
            logger.warning("%s holds no samples, so shard %s is empty.", files[0], self._task.shard)
        return table
