"""What a run would do and why. It hashes the files that look changed, and writes nothing."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from latent_assets.errors import LatentAssetsError, ModelError, SourceError
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.table import stages_shown
from latent_assets.pipeline.estimate.duration import require_timeable, time_batches
from latent_assets.pipeline.estimate.reasons import file_changes, setting_changes
from latent_assets.pipeline.estimate.sizing import ColumnSize, Size, size_of
from latent_assets.pipeline.losses import Comparison
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.rejects import RejectTally
from latent_assets.pipeline.reports import Observer, ShardReport
from latent_assets.pipeline.shard_state import RecheckTask, ShardState, Task, WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.read import read_shards
from latent_assets.pipeline.trials import CutShard
from latent_assets.store import SampleTable

_STOPPED_BY_STRICT = "the run would publish nothing, because `strict` is set."


def forecast(
    prepared: PreparedRecipe,
    observer: Observer | None = None,
    *,
    rehash: bool = False,
    timed: bool = False,
) -> dict[str, Any]:
    """As plain data. docs/upkeep.md describes it. With `timed`, a few real batches are timed."""
    if timed:
        require_timeable(prepared)
    started, outlook = time.perf_counter(), _Outlook(prepared)
    with DecodePool(prepared.loader, prepared.recipe.num_workers) as pool:
        _look_at_shards(prepared, outlook, pool, observer or Observer(), rehash)
        bucketed = outlook.unread if prepared.recipe.image.crop == "bucket" else ()
        size = size_of(prepared, outlook.tasks, ModelPool(prepared.recipe), pool, bucketed)
        # A run begins by looking at the source and the store in just this way.
        looking = prepared.seconds_preparing + time.perf_counter() - started
        summary = outlook.summary(size)
    if timed:
        try:
            summary |= _timing(prepared, outlook.tasks, size, looking)
        except (ModelError, SourceError) as error:
            failures = [*summary["failures"], f"the timed batches failed: {error}"]
            summary |= {"seconds": None, "timing": None, "failures": failures}
    return summary


def _look_at_shards(
    prepared: PreparedRecipe,
    outlook: "_Outlook",
    pool: DecodePool,
    observer: Observer,
    rehash: bool,
) -> None:
    def read(tasks: Sequence[Task]) -> None:
        for task, found in _recheck(prepared, tasks, pool, observer):
            if isinstance(found, SampleTable):
                state = ShardState(prepared, task.shard, prepared.producers, task.stamp, found)
                outlook.add(state.step_after_reading(), found)
            else:
                outlook.broken[task.shard] = found

    changed, unread = [], deque[WriteTask]()
    for shard in prepared.shards:
        state = ShardState.find(prepared, shard, prepared.producers)
        step = state.next_step(rehash)
        if isinstance(step, RecheckTask):
            changed.append(step)
        elif state.table:
            outlook.add(step, state.table, state.table_version)
        elif isinstance(step, WriteTask):
            unread.append(step)
    read(changed)
    # New files may be the ones that have gone, under other names, and only reading them tells.
    # That stops at a shard that has none of them, unless the fate of a strict run depends on it.
    while unread and (missing := outlook.count_missing_files()):
        task = unread.popleft()
        read([RecheckTask(task.shard, task.stamp)])
        if outlook.count_missing_files() == missing and not prepared.recipe.strict:
            break
    for task in unread:
        outlook.add(task, None)


def _timing(
    prepared: PreparedRecipe, tasks: Sequence[WriteTask], size: Size, looking: float
) -> dict[str, Any]:
    shards = [task.shard for task in tasks if task.shard not in size.broken]
    duration = time_batches(prepared, shards, size.columns)
    duration = duration._replace(start_up=looking + duration.start_up)
    return {"seconds": duration.start_up + duration.encoding, "timing": duration._asdict()}


def _recheck(
    prepared: PreparedRecipe, tasks: Sequence[Task], pool: DecodePool, observer: Observer
) -> Iterator[tuple[Task, SampleTable | LatentAssetsError]]:
    if tasks:
        observer.work_found(sum(task.stamp.source_bytes for task in tasks))
    for task in tasks:
        for _, event in read_shards(prepared, [task], pool, batch_size=1):
            if isinstance(event, Batch):
                observer.advanced(len(event.hashes), event.share * task.stamp.source_bytes)
            else:
                yield task, event.outcome


class _Outlook:
    def __init__(self, prepared: PreparedRecipe) -> None:
        self._prepared = prepared
        self._comparison = Comparison(prepared)
        self._published = self._comparison.published
        self._published_shards = {s.name for s in self._published.shards} if self._published else ()
        self.tasks: list[WriteTask] = []
        self._changes: dict[str, Counter[str]] = {}
        self._new_archives: set[str] = set()
        self._rejects = RejectTally()
        self._samples = 0
        self._buckets: Counter[str] = Counter()
        self.unread: set[str] = set()
        self.broken: dict[str, LatentAssetsError] = {}

    def count_missing_files(self) -> int:
        """Count the samples that have not been found again, if any has left the source."""
        has_removed_files = any(changes["removed"] for changes in self._changes.values())
        return len(self._comparison.lost_keys()) if has_removed_files else 0

    def add(
        self, step: WriteTask | ShardReport, table: SampleTable | None, version: int | None = None
    ) -> None:
        """`table` is what the shard holds now, unless only encoding it will tell."""
        if isinstance(step, WriteTask):
            self.tasks.append(step)
        if table:
            self._rejects.add(table.rejects)
            self._samples += len(table.keys)
            self._buckets += table.buckets
        elif isinstance(step, WriteTask):
            self.unread.add(step.shard)
            self._samples += step.rows or 0
        if table:
            before = self._comparison.add(step.shard, table, version)
            changes = self._changes[step.shard] = file_changes(before, table)
            if isinstance(self._prepared.shards[step.shard], CutShard) and changes["removed"]:
                changes["left out by the limit"] = changes.pop("removed")
        elif isinstance(step, WriteTask) and step.shard not in self._published_shards:
            self._changes[step.shard] = Counter({"added": step.rows or 0})
            if step.rows is None:
                self._new_archives.add(step.shard)

    def summary(self, size: Size) -> dict[str, Any]:
        prepared = self._prepared
        sizes = {
            producer: size.columns.get(producer, ColumnSize()) for producer in prepared.producers
        }
        losses = [] if prepared.why_withheld() else self._comparison.losses()
        columns = {
            producer.column.name: asdict(sizes[producer]) | {"why": self._why(producer)}
            for producer in prepared.producers
        }
        buckets = {}
        if prepared.recipe.image.crop == "bucket":
            probed = Counter({name: round(n) for name, n in size.contents.buckets.items()})
            found = dict((self._buckets + probed).most_common())
            buckets = {"buckets": found, "buckets_are_estimate": not size.contents.is_exact}
        trial = (
            {"limit": prepared.recipe.limit, "withheld": prepared.why_withheld()}
            if prepared.is_trial
            else {}
        )
        return (
            buckets
            | trial
            | {
                "store": prepared.recipe.store,
                "shards": len(prepared.shards),
                "shards_to_write": len(self.tasks),
                "changes": self._describe(list(prepared.shards)),
                "columns": columns,
                "dropped_columns": self._comparison.dropped_columns,
                "losses": losses,
                "to_encode": {
                    stage: max(
                        (
                            s.encoded
                            for o, s in sizes.items()
                            if o.stage == stage and o.runs_a_model
                        ),
                        default=0,
                    )
                    for stage in stages_shown(prepared.recipe)
                },
                "bytes": size.bytes,
                "is_estimate": size.is_estimate,
                "free_bytes": size.free_bytes,
                "fits": size.fits,
                "failures": self._failures(self.broken | size.broken)
                + [_STOPPED_BY_STRICT] * bool(losses and prepared.recipe.strict),
            }
        )

    def _failures(self, broken: Mapping[str, LatentAssetsError]) -> list[str]:
        if broken or any(task.rows is None for task in self.tasks):  # the total is unknown
            return [f"shard {shard} would fail: {error}" for shard, error in broken.items()]
        objection = self._rejects.objection(self._samples, self._prepared.recipe.max_rejected)
        return [f"the run would fail: {objection}"] if objection else []

    def _why(self, producer: ColumnProducer) -> list[str]:
        column = producer.column
        shards = [task.shard for task in self.tasks if producer in task.producers]
        published = self._published.columns if self._published else []
        before = next((other for other in published if other.name == column.name), None)
        if before is None:
            return ["a new column" if self._published else "nothing is published yet"]
        if before.fingerprint != column.fingerprint:
            return setting_changes(before, column)
        damaged = [shard for shard in shards if not self._describe([shard])]
        return self._describe(shards) + _counted(len(damaged), "shard", "damaged")

    def _describe(self, shards: Sequence[str]) -> list[str]:
        changes = sum((self._changes.get(shard, Counter()) for shard in shards), Counter[str]())
        archives = len(self._new_archives.intersection(shards))
        files = [line for what, n in changes.most_common() for line in _counted(n, "file", what)]
        return files + _counted(archives, "archive", "added")


def _counted(count: int, noun: str, what: str) -> list[str]:
    return [f"{count:,} {noun}{'s' * (count > 1)} {what}"] if count else []
