"""A dry run compares every shard with the store as a run would, but writes nothing.

`plan` and the Dagster UI both take their reasons from a dry run, so the two cannot disagree.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress

from latent_assets.errors import LatentAssetsError, abridge, counted
from latent_assets.hashing import digest_json
from latent_assets.media.loading import DecodeRequest, LoadedSample
from latent_assets.pipeline.changes import SnapshotDiff, setting_changes
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer
from latent_assets.pipeline.estimate.probing import ShardContents
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer
from latent_assets.pipeline.row_counts import RowCounts
from latent_assets.pipeline.shard_state import RecheckTask, ShardState, Task, WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.read import read_shards
from latent_assets.pipeline.tallies import SampleTally
from latent_assets.pipeline.trials import CutShard
from latent_assets.sources import KINDS, late_warnings
from latent_assets.store import SampleTable

# Videos and samples with partners are often rejected, so `plan` reads them all, up to these limits.
# A video costs only its packets and one frame, whereas partners are decoded with their target.
_MAX_VIDEOS_READ, _MAX_BYTES_OF_VIDEOS_READ = 4096, 8 * 2**30
_MAX_PAIRS_READ, _MAX_BYTES_OF_PAIRS_READ = 512, 2**29


class _OutOfTimeError(Exception):
    """A dry run has used up its time for hashing."""


class DryRunPool(DecodePool):
    """This pool finds a video's clips from its packets, and decodes only its first frame.

    The files in `rejected` are decoded in full, since their damage may show only then. With
    `decodes_clips`, all files are.
    """

    decodes_clips = False
    rejected: Collection[str] = ()
    deadline = math.inf
    """The pool checks this time after every row, as a batch of videos may take minutes to hash."""

    def load(
        self, requests: Iterable[DecodeRequest | LoadedSample]
    ) -> Generator[LoadedSample, None, None]:
        if not self.decodes_clips:
            requests = map(self._without_pixels, requests)
        with closing(super().load(requests)) as loaded:
            for sample in loaded:
                if time.monotonic() > self.deadline:
                    raise _OutOfTimeError
                yield sample

    def _without_pixels(
        self, request: DecodeRequest | LoadedSample
    ) -> DecodeRequest | LoadedSample:
        if isinstance(request, DecodeRequest) and request.sample.key not in self.rejected:
            return request._replace(without_pixels=True)
        return request


class DryRun:
    """A dry run finds each shard's task, and notes how the shard differs from the snapshot.

    Attributes:
        tasks: The task of each shard that has rows to write.
        contents: What each of those shards holds, if it has been read.
        counts: The counts of the rows in all shards that have been read.
        without_rows: The reason for each file in those shards that gives no row.
        unread: The shards that only the run itself will read.
        broken: The error of each shard that cannot be read.
        unhashed: The shards whose files look changed, but which there was no time to hash.
        only_touched: A proof for each shard whose files look changed, but hold what a stored sample
            table says. A later dry run that is given the proof need not hash them again.
    """

    def __init__(
        self,
        prepared: PreparedRecipe,
        pool: DryRunPool,
        observer: Observer | None = None,
        visit: Callable[[ShardState, bool], None] | None = None,
    ) -> None:
        """`visit` gets the state of each shard whose samples are known, and if they are stored."""
        self.prepared = prepared
        self.diff = SnapshotDiff(prepared)
        self.tally = SampleTally()
        self.tasks: list[WriteTask] = []
        self.contents: dict[str, ShardContents] = {}
        self.counts = RowCounts()
        self.without_rows: dict[str, str] = {}
        self.unread: set[str] = set()
        self.broken: dict[str, LatentAssetsError] = {}
        self.unhashed: set[str] = set()
        self.only_touched: dict[str, str] = {}
        self._pool, self._observer, self._visit = pool, observer or Observer(), visit
        self._changes: dict[str, Counter[str]] = {}
        self._new_archives: set[str] = set()
        self._unpublished: set[str] = set()

    def assess_shards(
        self,
        rehash: bool = False,
        max_seconds_hashing: float = math.inf,
        proofs: Mapping[str, str] = {},
        finds_rejects: bool = False,
    ) -> None:
        """Find each shard's task. `proofs` is the `only_touched` of an earlier dry run.

        With `finds_rejects`, unread videos or samples with partners are read too, if they are few.
        """
        prepared, changed, unread = self.prepared, [], deque[WriteTask]()
        for shard in prepared.shards:
            state = ShardState.find(prepared, shard, prepared.producers)
            step = state.next_step(rehash)
            if isinstance(step, RecheckTask):
                if proven := self._proven_table(step, proofs.get(shard)):
                    self._add_rechecked(step, proven)
                else:
                    changed.append(step)
            elif state.table:
                self._add(state, step if isinstance(step, WriteTask) else None)
            elif isinstance(step, WriteTask):
                unread.append(step)
        self._pool.deadline = time.monotonic() + max_seconds_hashing
        if finds_rejects and self._are_worth_reading(unread):
            changed += [RecheckTask(task.shard, task.stamp) for task in unread]
            unread.clear()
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
            self.tally.samples += task.rows or 0
            if task.shard not in self.diff.published_shards:
                planned = prepared.shards[task.shard]
                if task.rows is None and KINDS[planned.kind].is_archive:
                    self._new_archives.add(task.shard)
                else:
                    self._changes[task.shard] = Counter({"added": len(planned.files)})

    def why(self, producer: ColumnProducer) -> list[str]:
        """Give the reasons for which this column has rows to write."""
        if (reasons := self._recipe_changes(producer)) is not None:
            return reasons
        shards = [task.shard for task in self.tasks if producer in task.producers]
        damaged = [shard for shard in shards if not self.describe([shard])]
        of_files = self.describe(shards) + _counted(len(damaged), "shard", "damaged")
        return of_files + self._convention_changes(producer)

    def other_changes(self) -> list[str]:
        """List what publishing would change for readers, apart from the rows of the shards."""
        prepared, diff = self.prepared, self.diff
        found = [change for p in prepared.producers for change in self._convention_changes(p)]
        if diff.dropped_columns:
            found.append(f"the recipe no longer asks for {abridge(diff.dropped_columns)}")
        if diff.published_shards and diff.published.classes != prepared.origin.classes.names:
            found.append("the names of the classes have changed")
        return list(dict.fromkeys(found))

    def layout_warnings(self) -> list[str]:
        origin = self.prepared.origin
        return [*origin.description.warnings(), *late_warnings(self.tally.doubts, origin)]

    def losses(self) -> list[str]:
        return [] if self.prepared.why_withheld() else self.diff.losses()

    def refusals(self) -> list[str]:
        """Say why a run that could read every shard would still publish nothing."""
        recipe, found = self.prepared.recipe, []
        # The share of rejects can be judged only if the number of samples is known.
        if not (self.broken or self.unhashed or any(task.rows is None for task in self.tasks)):
            reason = self.tally.why_not_publishable(recipe.max_rejected)
            found += [f"the run would fail: {reason}"] if reason else []
        if recipe.strict and (self.losses() or self.layout_warnings()):
            found.append("the run would publish nothing, because `strict` is set.")
        return found

    def describe(self, shards: Sequence[str]) -> list[str]:
        """List how the files of these shards have changed, such as `3 files added`."""
        changes = sum((self._changes.get(shard, Counter()) for shard in shards), Counter[str]())
        files = [line for what, n in changes.most_common() for line in _counted(n, "file", what)]
        return files + _counted(len(self._new_archives.intersection(shards)), "archive", "added")

    def reasons_by_shard(self) -> dict[str, str]:
        """Say for each shard that is not published as it is now why that is so."""
        prepared, tasks = self.prepared, {task.shard: task for task in self.tasks}
        of_recipe = [why for p in prepared.producers for why in self._recipe_changes(p) or ()]
        found = {}
        for shard in prepared.shards:
            reasons = [*dict.fromkeys(of_recipe), *self._of_files(shard)]
            if shard in tasks:
                reasons = reasons or ["damaged"]
            elif shard in self._unpublished:
                reasons = reasons or ["encoded, but not published"]
            if reasons:
                found[shard] = "; ".join(reasons)
        return found | dict.fromkeys(
            sorted(self.diff.published_shards.keys() - prepared.shards.keys()),
            "published, but left out by the recipe",
        )

    def _of_files(self, shard: str) -> list[str]:
        if shard in self.broken:
            return [f"it would fail: {self.broken[shard]}"]
        if shard in self.unhashed:
            return ["the files look changed"]
        changes = ", ".join(self.describe([shard]))
        if not (changes and self.diff.published_shards):
            return []
        key = self.diff.first_changed_file.get(shard) or self.prepared.shards[shard].files[0]
        return [f"{changes} (first: {key})"]

    def _convention_changes(self, producer: ColumnProducer) -> list[str]:
        """List the new conventions of a column whose values stay, such as another scale."""
        column = producer.column
        return [
            f"{key} {before.conventions.get(key)} → {value}"
            for before in self.diff.published.columns
            if (before.name, before.fingerprint) == (column.name, column.fingerprint)
            for key, value in column.conventions.items()
            if before.conventions.get(key, value) != value
        ]

    def _recipe_changes(self, producer: ColumnProducer) -> list[str] | None:
        """Say how a column differs from the published one, or return None if it does not."""
        column, published = producer.column, self.diff.published.columns
        before = next((other for other in published if other.name == column.name), None)
        if before is None:
            return ["a new column" if published else "nothing is published yet"]
        if before.fingerprint != column.fingerprint:
            return setting_changes(before, column)
        return None

    def _are_worth_reading(self, tasks: Collection[Task]) -> bool:
        files = sum(len(self.prepared.shards[task.shard].files) for task in tasks)
        size = sum(task.stamp.source_bytes for task in tasks)
        if self.prepared.recipe.video:
            return files <= _MAX_VIDEOS_READ and size <= _MAX_BYTES_OF_VIDEOS_READ
        are_few = files <= _MAX_PAIRS_READ and size <= _MAX_BYTES_OF_PAIRS_READ
        return are_few and bool(self.prepared.recipe.partners)

    def _recheck(self, tasks: Sequence[RecheckTask]) -> None:
        prepared = self.prepared
        if prepared.recipe.video:
            tables = (prepared.ledger.tables(task.shard).newest() for task in tasks)
            self._pool.rejected = {key for each in tables if each for key in each.record.rejects}
        if tasks:
            self._observer.work_found(sum(task.stamp.source_bytes for task in tasks))
        self.unhashed.update(task.shard for task in tasks)
        with suppress(_OutOfTimeError):
            self._read(tasks)

    def _read(self, tasks: Sequence[RecheckTask]) -> None:
        share_left = 1.0
        for task, item in read_shards(self.prepared, tasks, self._pool, batch_sizes={}):
            if isinstance(item, Batch):
                share_left -= item.share
                self._observer.advanced(len(item.rows), item.share * task.stamp.source_bytes)
            else:
                # No batch has counted the rejects' share of the shard.
                self._observer.advanced(0, share_left * task.stamp.source_bytes)
                share_left = 1.0
                self.unhashed.remove(task.shard)
                if isinstance(item, SampleTable):
                    self._add_rechecked(task, item)
                else:
                    self.broken[task.shard] = item

    def _proven_table(self, task: Task, proof: str | None) -> SampleTable | None:
        tables = self.prepared.ledger.tables(task.shard).usable() if proof else ()
        return next((table for _, table in tables if self._proof(task, table) == proof), None)

    def _proof(self, task: Task, table: SampleTable) -> str:
        """Digest the claim that the task's files, read as they would be now, give this table."""
        reading = self.prepared.loader.criteria, self.prepared.decoder_versions
        return digest_json([task.stamp.digest, task.stamp.inodes, reading, table.model_dump()])

    def _add_rechecked(self, task: Task, table: SampleTable) -> None:
        prepared = self.prepared
        for _, stored in prepared.ledger.tables(task.shard).usable():
            if stored.says_the_same_as(table):
                self.only_touched[task.shard] = self._proof(task, stored)
                break
        state = ShardState(prepared, task.shard, prepared.producers, task.stamp, table)
        step = state.step_after_reading()
        self._add(state, step if isinstance(step, WriteTask) else None)

    def _add(self, state: ShardState, task: WriteTask | None) -> None:
        shard, table = state.shard, state.table
        assert table
        if task:
            self.tasks.append(task)
            self.contents[shard] = ShardContents.of(table, self.prepared)
        self.tally.add(table)
        self.counts.add(RowCounts.of(table))
        if self.prepared.recipe.video:
            with_rows = set(table.files)
            self.without_rows |= {k: why for k, why in table.rejects.items() if k not in with_rows}
        changes = self._changes[shard] = self.diff.add(shard, table, state.table_version)
        if isinstance(self.prepared.shards[shard], CutShard) and changes["removed"]:
            changes["left out by the limit"] = changes.pop("removed")
        published = self.diff.published_shards.get(shard)
        receipts = {p.column.name: found.version for p, found in state.receipts.items()}
        if not (published and receipts.items() <= published.receipts.items()):
            self._unpublished.add(shard)
        if self._visit:
            self._visit(state, bool(state.table_version) or shard in self.only_touched)

    def _count_missing_files(self) -> int:
        """Count the lost samples not yet matched to a new file, or 0 if no file was removed."""
        has_removed_files = any(changes["removed"] for changes in self._changes.values())
        return len(self.diff.lost_keys()) if has_removed_files else 0


def _counted(count: int, noun: str, what: str) -> list[str]:
    return [f"{counted(count, noun)} {what}"] if count else []
