"""One pass over a stream of shards on one device: reading, inference and writing, overlapped."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import NamedTuple

from latent_assets.errors import LatentAssetsError
from latent_assets.models import Usage
from latent_assets.pipeline.background import in_background
from latent_assets.pipeline.decoders import Decoders
from latent_assets.pipeline.inference import Engine, Pace, StartedBatch
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.reading import ShardEnd, read_shards
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.texts import with_texts
from latent_assets.pipeline.writing import ShardWriter
from latent_assets.store import SampleTable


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
    job: Job,
    tasks: Iterable[Task],
    engine: Engine,
    decoders: Decoders,
    pace: Pace,
    end_tasks: Callable[[], None] = lambda: None,
) -> Events:
    """Reading has a thread, as has feeding a GPU. They go on from shard to shard.

    If asking for the next task can block, `end_tasks` must end that wait.
    """

    def unblock() -> None:
        end_tasks()
        decoders.abort()

    batches = read_shards(job, tasks, decoders, pace.batch_size)
    events = with_texts(
        job, engine, engine.run(in_background(batches, pace.batches_ahead, unblock))
    )
    # A CPU's models stay in this thread. In another, glibc would not keep their large tensors,
    # and torch would start a second pool of threads, which makes both sleep between calls.
    if engine.is_on_gpu:
        events = in_background(events, pace.batches_ahead, unblock)
    with closing(events):
        started = time.perf_counter()
        for event in events:
            task = event.task
            with ShardWriter(job, task, engine, started) as writer:
                share_left = 1.0
                while not isinstance(event, ShardEnd):
                    writer.write(event)
                    if isinstance(event, StartedBatch):
                        batch = event.batch
                        yield Advanced(len(batch.hashes), batch.share * task.source_bytes)
                        share_left -= batch.share
                    event = next(events)
                yield Advanced(0, share_left * task.source_bytes)
                outcome = writer.commit(event.outcome)
            computed = {output.column.name: rows for output, rows in writer.computed.items()}
            usage = {output.column.name: usage for output, usage in writer.usage.items()}
            yield Finished(task.shard, outcome, computed, usage)
            started = time.perf_counter()
