"""Brings shards up to date, reading and decoding each sample once for all models."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from latent_assets.errors import DamagedStoreError, LatentAssetsError
from latent_assets.pipeline.background import in_background
from latent_assets.pipeline.columns import Output, Stage
from latent_assets.pipeline.decoders import Decoders
from latent_assets.pipeline.inference import Engine, Pace, StartedBatch
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.reading import read_shards
from latent_assets.pipeline.reports import Observer, ShardFailure, ShardReport
from latent_assets.pipeline.sizing import require_room, size_of
from latent_assets.pipeline.tasks import Task, assess, conclude
from latent_assets.pipeline.writing import ShardWriter
from latent_assets.sources import KINDS
from latent_assets.store import SampleTable

logger = logging.getLogger(__name__)

# Files that hold still need two. Each further one is for a change that came during the last.
_MAX_PASSES = 4

_Result = ShardReport | ShardFailure


def encode_shards(
    job: Job,
    shards: Iterable[str],
    stages: Collection[Stage],
    observer: Observer | None = None,
    *,
    rehash: bool = False,
) -> Generator[_Result, None, None]:
    """Give each shard a current sample table and the columns of `stages`.

    Yields one result for each, once it is committed. A shard that fails stops no other.
    With `rehash`, no file is taken for unchanged because of its size and time stamp.
    """
    wanted = [output for output in job.outputs if output.stage in stages]
    with job.lease, Decoders(job.loader, job.recipe.num_workers) as decoders:
        run = _Run(job, wanted, decoders, observer or Observer())
        tasks = yield from run.settle(assess(job, shard, wanted, rehash) for shard in shards)
        while tasks:
            # Files that look changed come first: only then is it known what has to be written.
            rechecks = [task for task in tasks if not task.outputs]
            writes = [task for task in tasks if task.outputs]
            now, later = (rechecks, writes) if rechecks else (writes, [])
            with closing(run.one_pass(now)) as steps:
                tasks = later + (yield from run.settle(steps))
        run.complete_timings()


def outstanding_shards(job: Job, observer: Observer) -> list[str]:
    """Those that fail the quick check or lack a column. The observer hears of the others."""
    outstanding = []
    for shard in job.shards:
        if isinstance(step := assess(job, shard, job.outputs, rehash=False), ShardReport):
            observer.shard_finished(step)
        else:
            outstanding.append(shard)
    return outstanding


class _Run:
    def __init__(
        self, job: Job, wanted: list[Output], decoders: Decoders, observer: Observer
    ) -> None:
        self._job = job
        self._wanted = wanted
        self._decoders = decoders
        self._observer = observer
        self._engine = Engine(job.recipe)
        self._computed: dict[str, Counter[Output]] = defaultdict(Counter)
        self._passes: Counter[str] = Counter()

    def settle(self, steps: Iterable[Task | _Result]) -> Generator[_Result, None, list[Task]]:
        """Yield what is finished, and return what is left to do."""
        tasks = []
        for step in steps:
            if isinstance(step, Task):
                tasks.append(step)
                continue
            if isinstance(step, ShardReport):
                computed = self._computed.pop(step.shard, Counter())
                columns = [
                    column._replace(encoded=computed[column.output] if column.output.model else 0)
                    for column in step.columns
                ]
                step = replace(step, columns=columns)
                self._observer.shard_finished(step)
            yield step
        return tasks

    def one_pass(self, tasks: Sequence[Task]) -> Generator[Task | _Result, None, None]:
        """Reading has a thread, as has feeding a GPU. They go on from shard to shard."""
        job, engine, observer = self._job, self._engine, self._observer
        job.fresh_stamps.clear()
        with job.timings.timing("start_up"):
            batch_size, ahead = self._prepare(tasks)
        observer.work_found(sum(task.source_bytes for task in tasks))
        batches = read_shards(job, tasks, self._decoders, batch_size)
        events = engine.run(in_background(batches, ahead, self._decoders.abort))
        # A CPU's models stay in this thread. In another, glibc would not keep their large tensors,
        # and torch would start a second pool of threads, which makes both sleep between calls.
        if engine.is_on_gpu:
            events = in_background(events, ahead, self._decoders.abort)
        with closing(events):
            for task in tasks:
                with ShardWriter(job, task, engine) as writer:
                    share_left = 1.0
                    while isinstance(event := next(events), StartedBatch):
                        writer.write(event)
                        rows, share = len(event.batch.hashes), event.batch.share
                        observer.advanced(rows, share * task.source_bytes)
                        share_left -= share
                    observer.advanced(0, share_left * task.source_bytes)
                    outcome = writer.commit(event.outcome)
                if isinstance(outcome, SampleTable):
                    self._computed[task.shard] += writer.computed
                yield self._next_step(task, outcome)
            next(events, None)  # lets the threads end by themselves, which spares the decoders

    def complete_timings(self) -> None:
        timings = self._job.timings
        timings.add("start_up", self._engine.seconds_choosing)
        timings.workers, timings.is_on_gpu = self._decoders.workers, self._engine.is_on_gpu
        timings.reads_archives = any(KINDS[s.kind].is_archive for s in self._job.shards.values())

    def _prepare(self, tasks: Sequence[Task]) -> Pace:
        size = size_of(self._job, tasks, self._engine, self._decoders)
        if self._job.recipe.check_room:
            require_room(self._job, size)
        lacking = [output for task in tasks for output in task.outputs if task.encodes(output)]
        return self._engine.prepare({output: size.columns[output].encoded for output in lacking})

    def _next_step(self, task: Task, outcome: SampleTable | LatentAssetsError) -> Task | _Result:
        if isinstance(outcome, SampleTable):
            step = conclude(self._job, task.shard, task.source_bytes, outcome, self._wanted)
            self._passes[task.shard] += 1
            if isinstance(step, Task) and self._passes[task.shard] == _MAX_PASSES:
                return ShardFailure(
                    task.shard, "its files keep changing. Run again when they rest."
                )
            return step
        if isinstance(outcome, DamagedStoreError):
            logger.warning("%s, so shard %s cannot carry those rows over.", outcome, task.shard)
            return assess(self._job, task.shard, self._wanted, rehash=False)
        return ShardFailure(task.shard, str(outcome))
