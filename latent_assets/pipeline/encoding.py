"""Brings shards up to date, reading and decoding each sample once for all models."""

from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing

from latent_assets.errors import LatentAssetsError
from latent_assets.pipeline.background import in_background
from latent_assets.pipeline.columns import Stage
from latent_assets.pipeline.decoders import Decoders
from latent_assets.pipeline.inference import Engine, StartedBatch
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.reading import read_shards
from latent_assets.pipeline.reports import Observer, ShardFailure, ShardReport
from latent_assets.pipeline.tasks import Task, assess, conclude
from latent_assets.pipeline.writing import ShardWriter
from latent_assets.store import SampleTable

_BATCHES_AHEAD = 2


def encode_shards(
    job: Job, shards: Iterable[str], stages: Collection[Stage], observer: Observer | None = None
) -> Generator[ShardReport | ShardFailure, None, None]:
    """Give each shard a current sample table and the columns of `stages`.

    Yields one result for each, once it is committed. A shard that fails stops no other.
    """
    observer = observer or Observer()
    wanted = [output for output in job.outputs if output.stage in stages]
    engine = Engine(job.recipe)

    def settle(
        steps: Iterable[Task | ShardReport | ShardFailure],
    ) -> Generator[ShardReport | ShardFailure, None, list[Task]]:
        """Yield what is finished, and return what is left to do."""
        tasks = []
        for step in steps:
            if isinstance(step, Task):
                tasks.append(step)
                continue
            if isinstance(step, ShardReport):
                observer.shard_finished(step)
            yield step
        return tasks

    tasks = yield from settle(assess(job, shard, wanted) for shard in shards)
    with Decoders(job.loader, job.recipe.num_workers) as decoders:
        # A second pass encodes the shards that a recheck in the first found to have changed.
        while tasks:
            with closing(_one_pass(job, tasks, engine, decoders, observer)) as outcomes:
                tasks = yield from settle(
                    conclude(job, task, outcome, wanted)
                    if isinstance(outcome, SampleTable)
                    else ShardFailure(task.shard, str(outcome))
                    for task, outcome in outcomes
                )


def _one_pass(
    job: Job, tasks: Sequence[Task], engine: Engine, decoders: Decoders, observer: Observer
) -> Generator[tuple[Task, SampleTable | LatentAssetsError], None, None]:
    """Reading, inference and writing each have a thread, which goes on from shard to shard."""
    batch_size = engine.prepare(tasks)
    observer.work_found(sum(task.stamp.source_bytes for task in tasks))
    batches = in_background(read_shards(job, tasks, decoders, batch_size), _BATCHES_AHEAD)
    with closing(in_background(engine.run(batches), _BATCHES_AHEAD)) as events:
        for task in tasks:
            with ShardWriter(job, task, engine) as writer:
                share_left = 1.0
                while isinstance(event := next(events), StartedBatch):
                    writer.write(event)
                    observer.advanced(event.samples, event.share * task.stamp.source_bytes)
                    share_left -= event.share
                observer.advanced(0, share_left * task.stamp.source_bytes)
                read = event.outcome
                outcome = writer.commit(read) if isinstance(read, SampleTable) else read
            yield task, outcome
