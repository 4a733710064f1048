"""This module brings shards up to date, by running one pass after another until no task is left."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from latent_assets.errors import DamagedStoreError, SourceUnavailableError, get_logger
from latent_assets.models import Usage
from latent_assets.pipeline.columns.contract import ColumnProducer, Stage
from latent_assets.pipeline.columns.passes import in_passes
from latent_assets.pipeline.fleet.placement import Placement
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer, ShardFailure, ShardReport
from latent_assets.pipeline.shard_state import RecheckTask, ShardState, Task, WriteTask, assess_all
from latent_assets.pipeline.stages.overlap import Advanced, Finished
from latent_assets.sources import Stamp
from latent_assets.store import SampleTable

logger = get_logger(__name__)

# A shard needs a recheck and then a write for each group of models, unless its files change during
# a pass. It gets this many passes besides the writes.
_SPARE_PASSES = 3
SECONDS_BEFORE_RETRIES = (1, 5, 25)

_Result = ShardReport | ShardFailure


def encode_shards(
    prepared: PreparedRecipe,
    shards: Iterable[str],
    stages: Collection[Stage],
    observer: Observer | None = None,
    *,
    rehash: bool = False,
    stamps: Mapping[str, Stamp] | None = None,
) -> Generator[_Result, None, None]:
    """Give each shard a current sample table and the columns of `stages`.

    One result is yielded for each shard, once it is committed. A shard that fails stops no other.
    With `rehash`, every file is hashed, whatever its size and times. `stamps` are those that the
    caller has just taken, which avoids a second quick check of the files.
    """
    wanted = [producer for producer in prepared.producers if producer.stage in stages]
    observer = observer or Observer()
    with prepared.lease, Placement(prepared, observer) as placement:
        run = _Run(prepared, wanted, placement, observer)
        yield from run.results_among(assess_all(prepared, shards, wanted, rehash, stamps))
        while run.tasks:
            with closing(run.next_pass()) as steps:
                yield from run.results_among(steps)


@dataclass
class _Run:
    prepared: PreparedRecipe
    wanted: list[ColumnProducer]
    placement: Placement
    observer: Observer
    tasks: list[Task] = field(default_factory=list)
    """These tasks are waiting for a pass."""
    committed: dict[str, list[Finished]] = field(default_factory=lambda: defaultdict(list))
    retries: Counter[str] = field(default_factory=Counter)
    not_before: float = 0.0

    def results_among(self, steps: Iterable[Task | _Result]) -> Generator[_Result, None, None]:
        """Yield the reports and failures among `steps`, and queue the tasks for a later pass."""
        for step in steps:
            if isinstance(step, Task):
                self.tasks.append(step)
            elif isinstance(step, ShardFailure):
                yield step
            else:
                report = self._with_work_done(step)
                self.observer.shard_finished(report)
                yield report

    def next_pass(self) -> Generator[Task | _Result, None, None]:
        """Run some of the waiting tasks, and yield what each of their shards needs next."""
        # Rechecks come first, because only then is it known what has to be written.
        tasks: Sequence[Task] = [task for task in self.tasks if isinstance(task, RecheckTask)]
        writes = [] if tasks else [task for task in self.tasks if isinstance(task, WriteTask)]
        tasks = tasks or self._part_of_first_pass(writes)
        by_shard = {task.shard: task for task in tasks}
        self.tasks = [task for task in self.tasks if task.shard not in by_shard]
        time.sleep(max(self.not_before - time.monotonic(), 0))
        with closing(self.placement.run(tasks, writes)) as events:
            for event in events:
                if isinstance(event, Advanced):
                    self.observer.advanced(*event)
                else:
                    yield self._step_after(by_shard[event.shard], event)

    def _part_of_first_pass(self, writes: list[WriteTask]) -> list[WriteTask]:
        """Leave out the columns that must wait for a later pass, which the shards then ask for."""
        unwritten = {producer for task in writes for producer in task.producers}
        first, *_ = in_passes(producer for producer in self.wanted if producer in unwritten)
        parts = (replace(t, producers=[p for p in t.producers if p in first]) for t in writes)
        return [task for task in parts if task.producers]

    def _with_work_done(self, report: ShardReport) -> ShardReport:
        """Add to the report what the models have computed for its shard, in all passes."""
        if not (passes := self.committed.pop(report.shard, None)):
            return report
        computed: Counter[str] = Counter()
        usage: dict[str, Usage] = {}
        for finished in passes:
            computed.update(finished.computed)
            for name, more in finished.usage.items():
                if more.forms:
                    usage[name] = usage.get(name, Usage()).merge(more)
        columns = [
            c._replace(encoded=computed[c.producer.column.name]) if c.producer.runs_a_model else c
            for c in report.columns
        ]
        return replace(report, columns=columns, usage=usage, stamp=None)

    def _step_after(self, task: Task, finished: Finished) -> Task | _Result:
        shard, outcome = finished.shard, finished.outcome
        if isinstance(outcome, SampleTable):
            self.committed[shard].append(finished)
            state = ShardState(self.prepared, shard, self.wanted, task.stamp, outcome)
            step = state.step_after_reading()
            most_passes = _SPARE_PASSES + max(len(in_passes(self.wanted)), 1)
            if isinstance(step, Task) and len(self.committed[shard]) == most_passes:
                return ShardFailure(shard, "its files keep changing. Run again when they rest.")
            return step
        if isinstance(outcome, DamagedStoreError):
            logger.warning("%s, so shard %s cannot carry those rows over.", outcome, shard)
            self.prepared.forget_earlier_rows()
            return ShardState.find(self.prepared, shard, self.wanted).next_step()
        waits = SECONDS_BEFORE_RETRIES[self.retries[shard] :]
        if isinstance(outcome, SourceUnavailableError) and waits:
            reason = str(outcome).removesuffix(" Run again.")
            logger.warning("Shard %s is tried again in %g s or more: %s", shard, waits[0], reason)
            self.retries[shard] += 1
            self.not_before = max(self.not_before, time.monotonic() + waits[0])
            return replace(task)  # The copy gets a fresh `failed` event.
        return ShardFailure(shard, str(outcome))
