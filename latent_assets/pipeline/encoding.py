"""Brings shards up to date, reading and decoding each sample once for all models."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from latent_assets.errors import DamagedStoreError, SourceUnavailableError
from latent_assets.models import Usage
from latent_assets.pipeline.columns import Output, Stage
from latent_assets.pipeline.passes import Advanced, Finished
from latent_assets.pipeline.placement import Placement
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer, ShardFailure, ShardReport
from latent_assets.pipeline.tasks import Task, assess, assess_all, conclude
from latent_assets.store import SampleTable

logger = logging.getLogger(__name__)

# Files that hold still need two. Each further one is for a change that came during the last.
_MAX_PASSES = 4
SECONDS_BEFORE_RETRIES = (1, 5, 25)

_Result = ShardReport | ShardFailure


def encode_shards(
    prepared: PreparedRecipe,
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
    wanted = [output for output in prepared.outputs if output.stage in stages]
    observer = observer or Observer()
    with prepared.lease, Placement(prepared, observer) as placement:
        run = _Run(prepared, wanted, placement, observer)
        tasks = yield from run.settle(assess_all(prepared, shards, wanted, rehash))
        while tasks:
            # Files that look changed come first: only then is it known what has to be written.
            rechecks = [task for task in tasks if not task.outputs]
            writes = [task for task in tasks if task.outputs]
            now, later = (rechecks, writes) if rechecks else (writes, [])
            with closing(run.one_pass(now)) as steps:
                tasks = later + (yield from run.settle(steps))


class _Run:
    def __init__(
        self,
        prepared: PreparedRecipe,
        wanted: list[Output],
        placement: Placement,
        observer: Observer,
    ) -> None:
        self._job = prepared
        self._wanted = wanted
        self._placement = placement
        self._observer = observer
        self._committed: dict[str, list[Finished]] = defaultdict(list)
        self._passes: Counter[str] = Counter()
        self._faults: Counter[str] = Counter()
        self._not_before = 0.0

    def settle(self, steps: Iterable[Task | _Result]) -> Generator[_Result, None, list[Task]]:
        """Yield what is finished, and return what is left to do."""
        tasks = []
        for step in steps:
            if isinstance(step, Task):
                tasks.append(step)
                continue
            if isinstance(step, ShardReport):
                step = self._with_work_done(step)
                self._observer.shard_finished(step)
            yield step
        return tasks

    def one_pass(self, tasks: Sequence[Task]) -> Generator[Task | _Result, None, None]:
        time.sleep(max(self._not_before - time.monotonic(), 0))
        self._job.fresh_stamps.clear()
        by_shard = {task.shard: task for task in tasks}
        with closing(self._placement.run(tasks)) as events:
            for event in events:
                if isinstance(event, Advanced):
                    self._observer.advanced(*event)
                else:
                    yield self._next_step(by_shard[event.shard], event)

    def _with_work_done(self, report: ShardReport) -> ShardReport:
        """Add to the report what the models have computed for its shard, in all passes."""
        computed: Counter[str] = Counter()
        usage: dict[str, Usage] = {}
        for finished in self._committed.pop(report.shard, []):
            computed.update(finished.computed)
            for name, more in finished.usage.items():
                if more.forms:
                    usage[name] = usage.get(name, Usage()).merge(more)
        columns = [
            c._replace(encoded=computed[c.output.column.name] if c.output.model else 0)
            for c in report.columns
        ]
        return replace(report, columns=columns, usage=usage)

    def _next_step(self, task: Task, finished: Finished) -> Task | _Result:
        shard, outcome = finished.shard, finished.outcome
        if isinstance(outcome, SampleTable):
            self._committed[shard].append(finished)
            step = conclude(self._job, shard, task.source_bytes, outcome, self._wanted)
            self._passes[shard] += 1
            if isinstance(step, Task) and self._passes[shard] == _MAX_PASSES:
                return ShardFailure(shard, "its files keep changing. Run again when they rest.")
            return replace(step, stamp=task.stamp) if isinstance(step, Task) else step
        if isinstance(outcome, DamagedStoreError):
            logger.warning("%s, so shard %s cannot carry those rows over.", outcome, shard)
            self._job.row_indexes.clear()
            return assess(self._job, shard, self._wanted, rehash=False)
        waits = SECONDS_BEFORE_RETRIES[self._faults[shard] :]
        if isinstance(outcome, SourceUnavailableError) and waits:
            reason = str(outcome).removesuffix(" Run again.")
            logger.warning("Shard %s is tried again in %g s or more: %s", shard, waits[0], reason)
            self._faults[shard] += 1
            self._not_before = max(self._not_before, time.monotonic() + waits[0])
            return replace(task, failed=threading.Event())
        return ShardFailure(shard, str(outcome))
