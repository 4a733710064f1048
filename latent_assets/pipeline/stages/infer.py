"""The infer stage gives each batch to its columns' producers, which queue their models' work."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from latent_assets.errors import ModelError
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer, PendingRows
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.shard_state import Task
from latent_assets.pipeline.stages.read import ShardEnd


class StartedBatch(NamedTuple):
    """A started batch has been queued on the models, and has released its decoded samples."""

    batch: Batch
    pending: dict[ColumnProducer, PendingRows] | ModelError


def start_batches(
    models: ModelPool, events: Generator[tuple[Task, Batch | ShardEnd], None, None]
) -> Generator[tuple[Task, StartedBatch | ShardEnd], None, None]:
    with closing(events):
        for task, item in events:
            if not isinstance(item, Batch):
                yield task, item
            elif not task.failed.is_set():
                yield task, _start(models, item)


def _start(models: ModelPool, batch: Batch) -> StartedBatch:
    try:
        return StartedBatch(batch, {each: each.start(batch, models) for each in batch.earlier})
    except ModelError as error:
        return StartedBatch(batch, error)
    finally:
        batch.lacking, batch.shared = [], {}
