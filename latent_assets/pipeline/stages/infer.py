"""The infer stage gives each batch to its columns' producers, which queue their models' work."""

from collections import Counter
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from latent_assets.errors import ModelError
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer, PendingRows
from latent_assets.pipeline.columns.model_pool import BatchSettings, ModelPool
from latent_assets.pipeline.shard_state import Task
from latent_assets.pipeline.stages.read import ShardEnd
from latent_assets.store import EarlierRows

if TYPE_CHECKING:
    from latent_assets.models.runner import Runner


class StartedBatch(NamedTuple):
    """A started batch is on its way through the models. It no longer holds its decoded samples."""

    pending: dict[ColumnProducer, PendingRows] | ModelError
    earlier: dict[ColumnProducer, EarlierRows]
    samples: int
    share: float


def load_models(
    models: ModelPool, rows: Mapping[ColumnProducer, int], is_rehearsal: bool = False
) -> BatchSettings:
    """Load the models of these columns, each of which lacks about that many rows."""
    samples: Counter[Runner] = Counter()
    for producer, count in rows.items():
        if runner := producer.load(models):
            samples[runner] += count
    return models.expect(samples, is_rehearsal)


def start_batches(
    models: ModelPool, events: Generator[tuple[Task, Batch | ShardEnd], None, None]
) -> Generator[tuple[Task, StartedBatch | ShardEnd], None, None]:
    with closing(events):
        for task, item in events:
            if isinstance(item, ShardEnd):
                yield task, item
            elif not task.failed.is_set():
                yield task, _start(models, item)


def _start(models: ModelPool, batch: Batch) -> StartedBatch:
    pending: dict[ColumnProducer, PendingRows] | ModelError
    try:
        pending = {producer: producer.start(batch, models) for producer in batch.earlier}
    except ModelError as error:
        pending = error
    # The samples of a batch of captions have been counted already.
    is_of_captions = any(producer.reads_captions for producer in batch.earlier)
    return StartedBatch(
        pending, batch.earlier, 0 if is_of_captions else len(batch.rows), batch.share
    )
