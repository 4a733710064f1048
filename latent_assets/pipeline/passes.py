"""One pass over a stream of shards on one device: reading, inference and writing, overlapped."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import NamedTuple

from latent_assets.errors import LatentAssetsError
from latent_assets.models import Usage
from latent_assets.pipeline.background import in_background
from latent_assets.pipeline.decoders import DecodePool
from latent_assets.pipeline.inference import BatchSettings, ModelPool, StartedBatch
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reading import ShardEnd, read_shards
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.texts import StartedTexts, with_texts
from latent_assets.pipeline.writing import ShardWriter
from latent_assets.store import SampleTable

# These last a quarter of a second at 8,000 images a second.
_BATCHES_DURING_A_COMMIT = 32


class Advanced(NamedTuple):
    samples: int
    source_bytes: float


class Finished(NamedTuple):
    shard: str
    outcome: SampleTable | LatentAssetsError
    computed: dict[str, int]
    """By column: the rows that were not carried over."""
    usage: Mapping[str, Usage] = {}
    """This says for each column how those rows were computed."""


Events = Generator[Advanced | Finished, None, None]


def run_pass(
    prepared: PreparedRecipe,
    tasks: Iterable[Task],
    engine: ModelPool,
    decoders: DecodePool,
    pace: BatchSettings,
    end_tasks: Callable[[], None] = lambda: None,
) -> Events:
    """Reading has a thread, as have feeding a GPU and taking its rows, which go on during a commit.

    If asking for the next task can block, `end_tasks` must end that wait.
    """

    def unblock() -> None:
        end_tasks()
        decoders.abort()

    batches = read_shards(prepared, tasks, decoders, pace.batch_size)
    events = with_texts(
        prepared, engine, engine.run(in_background(batches, pace.batches_ahead, unblock))
    )
    # A CPU's models stay in this thread. In another, glibc would not keep their large tensors,
    # and torch would start a second pool of threads, which makes both sleep between calls.
    if engine.is_on_gpu:
        events = in_background(events, pace.batches_ahead, unblock)
    unfinished: set[ShardWriter] = set()
    written = _write_shards(prepared, engine, events, unfinished)
    if engine.is_on_gpu:
        written = in_background(written, _BATCHES_DURING_A_COMMIT, unblock)
    try:
        with closing(written):
            for step in written:
                if isinstance(step, Advanced):
                    yield step
                    continue
                writer, end = step
                with writer:
                    outcome = writer.commit(end.outcome)
                unfinished.remove(writer)
                computed = {output.column.name: rows for output, rows in writer.computed.items()}
                usage = {output.column.name: usage for output, usage in writer.usage.items()}
                yield Finished(end.task.shard, outcome, computed, usage)
    finally:
        for writer in unfinished:
            writer.close()


def _write_shards(
    prepared: PreparedRecipe,
    engine: ModelPool,
    events: Generator[StartedBatch | StartedTexts | ShardEnd, None, None],
    unfinished: set[ShardWriter],
) -> Generator[Advanced | tuple[ShardWriter, ShardEnd], None, None]:
    """Hand each shard's rows to a new writer. The caller commits it, and closes all of them."""
    with closing(events):
        started = time.perf_counter()
        for event in events:
            task, share_left = event.task, 1.0
            unfinished.add(writer := ShardWriter(prepared, task, engine, started))
            while not isinstance(event, ShardEnd):
                writer.write(event)
                if isinstance(event, StartedBatch):
                    yield Advanced(len(event.batch.hashes), event.batch.share * task.source_bytes)
                    share_left -= event.batch.share
                event = next(events)
            yield Advanced(0, share_left * task.source_bytes)
            yield writer, event
            started = time.perf_counter()
