"""A forecast says what a run would do, and why. Files may be hashed, but nothing is written."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from latent_assets.errors import LatentAssetsError, ModelError, RecipeError, SourceError
from latent_assets.pipeline.changes import SnapshotDiff, setting_changes
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.table import stages_shown
from latent_assets.pipeline.estimate.duration import estimate_duration
from latent_assets.pipeline.estimate.sizing import SizeEstimate
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer, ShardReport
from latent_assets.pipeline.shard_state import RecheckTask, ShardState, WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.read import read_shards
from latent_assets.pipeline.tallies import SampleTally
from latent_assets.pipeline.trials import CutShard
from latent_assets.store import SampleTable


def forecast(
    prepared: PreparedRecipe,
    observer: Observer | None = None,
    *,
    rehash: bool = False,
    timed: bool = False,
) -> dict[str, Any]:
    """Return the data that docs/upkeep.md describes. With `timed`, a few real batches are timed."""
    if timed and prepared.recipe.ray:
        raise RecipeError(
            "--time measures this machine, but the recipe runs on Ray. Call it on one of the "
            "cluster's nodes with `--devices all`, and divide by the number of nodes."
        )
    started = time.perf_counter()
    with DecodePool(prepared.loader, prepared.recipe.num_workers) as pool:
        dry_run = _DryRun(prepared, pool, observer or Observer())
        dry_run.assess_shards(rehash)
        bucketed = dry_run.unread if prepared.modality.usual_shapes > 1 else ()
        size = SizeEstimate(prepared, dry_run.tasks, ModelPool(prepared.recipe), pool, bucketed)
        # A real run starts with the same scan of the source and the store, so its time counts.
        looking = prepared.seconds_preparing + time.perf_counter() - started
        summary = dry_run.summary(size)
    if not timed:
        return summary
    shards = [task.shard for task in dry_run.tasks if task.shard not in size.broken]
    try:
        duration = estimate_duration(prepared, shards, size.columns)
    except (ModelError, SourceError) as error:
        summary["failures"].append(f"the timed batches failed: {error}")
        return summary | {"seconds": None, "timing": None}
    timing = duration._replace(start_up=looking + duration.start_up)
    return summary | {"seconds": timing.start_up + timing.encoding, "timing": timing._asdict()}


class _DryRun:
    """A dry run finds each shard's task as a run would, and notes how the shard has changed."""

    def __init__(self, prepared: PreparedRecipe, pool: DecodePool, observer: Observer) -> None:
        self._prepared = prepared
        self._pool = pool
        self._observer = observer
        self._diff = SnapshotDiff(prepared)
        self._tally = SampleTally()
        self._changes: dict[str, Counter[str]] = {}
        self._new_archives: set[str] = set()
        self._broken: dict[str, LatentAssetsError] = {}
        self.tasks: list[WriteTask] = []
        self.unread: set[str] = set()
        """Only the run itself will read these shards."""

    def assess_shards(self, rehash: bool) -> None:
        prepared, changed, unread = self._prepared, [], deque[WriteTask]()
        for shard in prepared.shards:
            state = ShardState.find(prepared, shard, prepared.producers)
            step = state.next_step(rehash)
            if isinstance(step, RecheckTask):
                changed.append(step)
            elif state.table:
                self._add(step, state.table, state.table_version)
            elif isinstance(step, WriteTask):
                unread.append(step)
        self._recheck(changed)
        # New files may be renamed copies of removed ones, which only hashing them can show. Stop at
        # the first shard without a match, unless `strict` needs the exact losses.
        while unread and (missing := self._count_missing_files()):
            task = unread.popleft()
            self._recheck([RecheckTask(task.shard, task.stamp)])
            if self._count_missing_files() == missing and not prepared.recipe.strict:
                break
        for task in unread:
            self.tasks.append(task)
            self.unread.add(task.shard)
            self._tally.samples += task.rows or 0
            if task.shard not in self._diff.published_shards:
                self._changes[task.shard] = Counter({"added": task.rows or 0})
                if task.rows is None:
                    self._new_archives.add(task.shard)

    def _recheck(self, tasks: Sequence[RecheckTask]) -> None:
        prepared = self._prepared
        if tasks:
            self._observer.work_found(sum(task.stamp.source_bytes for task in tasks))
        for task, item in read_shards(prepared, tasks, self._pool, batch_size=1):
            if isinstance(item, Batch):
                self._observer.advanced(len(item.rows), item.share * task.stamp.source_bytes)
            elif isinstance(item, SampleTable):
                state = ShardState(prepared, task.shard, prepared.producers, task.stamp, item)
                self._add(state.step_after_reading(), item)
            else:
                self._broken[task.shard] = item

    def _add(
        self, step: WriteTask | ShardReport, table: SampleTable, version: int | None = None
    ) -> None:
        if isinstance(step, WriteTask):
            self.tasks.append(step)
        self._tally.add(table)
        changes = self._changes[step.shard] = self._diff.add(step.shard, table, version)
        if isinstance(self._prepared.shards[step.shard], CutShard) and changes["removed"]:
            changes["left out by the limit"] = changes.pop("removed")

    def _count_missing_files(self) -> int:
        """Count the lost samples not yet matched to a new file, or 0 if no file was removed."""
        has_removed_files = any(changes["removed"] for changes in self._changes.values())
        return len(self._diff.lost_keys()) if has_removed_files else 0

    def summary(self, size: SizeEstimate) -> dict[str, Any]:
        prepared, recipe = self._prepared, self._prepared.recipe
        withheld = prepared.why_withheld()
        losses = [] if withheld else self._diff.losses()
        failures = self._failures(self._broken | size.broken)
        if losses and recipe.strict:
            failures.append("the run would publish nothing, because `strict` is set.")
        columns, to_encode = {}, dict.fromkeys(stages_shown(recipe), 0)
        for producer in prepared.producers:
            column = size.columns[producer]
            columns[producer.column.name] = asdict(column) | {"why": self._why(producer)}
            if producer.runs_a_model:
                to_encode[producer.stage] = max(to_encode[producer.stage], column.encoded)
        summary: dict[str, Any] = {}
        if prepared.modality.usual_shapes > 1:
            probed = Counter({name: round(count) for name, count in size.buckets.items()})
            buckets = dict((self._tally.buckets + probed).most_common())
            summary |= {"buckets": buckets, "buckets_are_estimate": not size.has_seen_all}
        if prepared.is_trial:
            summary |= {"limit": recipe.limit, "withheld": withheld}
        return summary | {
            "store": recipe.store,
            "shards": len(prepared.shards),
            "shards_to_write": len(self.tasks),
            "changes": self._describe(list(prepared.shards)),
            "columns": columns,
            "dropped_columns": self._diff.dropped_columns,
            "losses": losses,
            "to_encode": to_encode,
            "bytes": size.bytes,
            "is_estimate": size.is_estimate,
            "free_bytes": size.free_bytes,
            "fits": size.fits,
            "failures": failures,
        }

    def _failures(self, broken: dict[str, LatentAssetsError]) -> list[str]:
        # The share of rejects can be judged only if the number of samples is known.
        if broken or any(task.rows is None for task in self.tasks):
            return [f"shard {shard} would fail: {error}" for shard, error in broken.items()]
        reason = self._tally.why_not_publishable(self._prepared.recipe.max_rejected)
        return [f"the run would fail: {reason}"] if reason else []

    def _why(self, producer: ColumnProducer) -> list[str]:
        """Give the reasons for which this column has rows to write."""
        column, published = producer.column, self._diff.published.columns
        before = next((other for other in published if other.name == column.name), None)
        if before is None:
            return ["a new column" if published else "nothing is published yet"]
        if before.fingerprint != column.fingerprint:
            return setting_changes(before, column)
        shards = [task.shard for task in self.tasks if producer in task.producers]
        damaged = [shard for shard in shards if not self._describe([shard])]
        return self._describe(shards) + _counted(len(damaged), "shard", "damaged")

    def _describe(self, shards: Sequence[str]) -> list[str]:
        """List how the files of these shards have changed, such as `3 files added`."""
        changes = sum((self._changes.get(shard, Counter()) for shard in shards), Counter[str]())
        files = [line for what, n in changes.most_common() for line in _counted(n, "file", what)]
        return files + _counted(len(self._new_archives.intersection(shards)), "archive", "added")


def _counted(count: int, noun: str, what: str) -> list[str]:
    return [f"{count:,} {noun if count == 1 else noun + 's'} {what}"] if count else []
