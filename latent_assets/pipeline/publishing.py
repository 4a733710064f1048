"""Publishing ends a run: if every shard is current, it switches readers to a new snapshot."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from latent_assets.errors import RunError, get_logger
from latent_assets.media import modality_of
from latent_assets.pipeline.changes import SnapshotDiff
from latent_assets.pipeline.preparation import listed_again
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Coverage, Withheld
from latent_assets.pipeline.shard_state import ShardState
from latent_assets.pipeline.tallies import ClassTally, DuplicateTally, SampleTally
from latent_assets.sources import Stamp, late_warnings
from latent_assets.statistics import ChannelStats
from latent_assets.store import PublishedShard, SampleTable, Snapshot, Sums
from latent_assets.strictness import warn_or_refuse

logger = get_logger(__name__)

_KEYS_SHOWN = 3


def publish(prepared: PreparedRecipe, stamps: Mapping[str, Stamp] | None = None) -> Coverage:
    """Publish a snapshot if every shard is current. Only records are read, and no arrays.

    If the caller has just found every shard current, its `stamps` avoid a second quick check. They
    are used only to confirm the published snapshot. A new snapshot always checks the files again.
    """
    with prepared.lease:
        ledger, coverage = prepared.ledger, None
        if stamps and stamps.keys() >= prepared.shards.keys() and ledger.published_version():
            survey = _Survey(prepared, stamps)
            if coverage := survey.coverage_if_published():
                survey.report_differences()
        # After losing a race, retry with a fresh survey, so stale state never replaces newer state.
        while not coverage:
            coverage = _try_to_publish(prepared)
        if coverage.snapshot:
            ledger.snapshots.confirm(coverage.snapshot)
    return coverage


def published_coverage(
    prepared: PreparedRecipe, stamps: Mapping[str, Stamp] | None = None
) -> Coverage | None:
    """Return the coverage if the published snapshot is what `publish` would make, or else None."""
    if not prepared.ledger.published_version():
        return None
    return _Survey(prepared, stamps or {}).coverage_if_published()


def _try_to_publish(leaseholder: PreparedRecipe) -> Coverage | None:
    """Return the coverage, or None if the store has changed and must be surveyed again."""
    snapshots, recipe = leaseholder.ledger.snapshots, leaseholder.recipe
    version = snapshots.next_version()
    # The run's listing may be hours old, and a later run may have published a newer one since.
    prepared = listed_again(leaseholder) if version > 1 else leaseholder
    diff = SnapshotDiff(prepared)
    survey = _Survey(prepared, {}, diff)
    if survey.missing:
        return survey.coverage(snapshot=None)
    survey.report_differences()
    if reason := prepared.why_withheld():
        return Withheld(**vars(survey.coverage(snapshot=None)), reason=reason)
    if reason := survey.tally.why_not_publishable(recipe.max_rejected):
        raise RunError(reason)
    if survey.rank_classes_again():
        return None
    snapshot = survey.snapshot()
    if snapshots.newest() == (version - 1, snapshot):
        return survey.coverage(version - 1)
    doubts = [*diff.losses(), *survey.missing_labels(), *survey.layout_warnings(diff)]
    if recipe.strict:  # The listing may have been quiet, or may be newer than the run's.
        doubts += prepared.origin.description.warnings()
    warn_or_refuse(*doubts, strict=recipe.strict, error=RunError)
    leaseholder.lease.renew()
    if not snapshots.create(version, snapshot):
        return None
    survey.warn_of_captions()
    # A new release may find other labels or captions in the same files, which nobody expects.
    is_unasked = snapshot.recipe == diff.published.recipe and diff.follows_an_upgrade
    for remark in diff.remarks():
        logger.log(logging.WARNING if is_unasked else logging.INFO, "%s", remark)
    coverage, dropped = survey.coverage(version), diff.dropped_columns
    return replace(coverage, added=diff.added, removed=diff.removed, dropped_columns=dropped)


class _Survey:
    """A survey checks every shard, and adds up the records of those that are current."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        stamps: Mapping[str, Stamp],
        diff: SnapshotDiff | None = None,
    ) -> None:
        self._prepared = prepared
        self._diff = diff
        self.tally = SampleTally()
        self._classes = ClassTally(prepared.origin.classes.names)
        self._duplicates = DuplicateTally()
        self.missing: list[str] = []
        self._shards: dict[str, PublishedShard] = {}
        self._statistics: dict[str, ChannelStats] = {}
        self._truncated: Counter[str] = Counter()
        self._unknown_tokens: Counter[str] = Counter()
        self._keys_with_unknown_tokens: dict[str, list[str]] = defaultdict(list)

        def current_state(shard: str) -> ShardState | None:
            stamp = stamps.get(shard)
            state = ShardState.find(prepared, shard, prepared.producers, stamp, on_any_mount=True)
            return state if state.is_current else None

        states = prepared.ledger.files.map(current_state, prepared.shards)
        for shard, state in zip(prepared.shards, states, strict=True):
            if state:
                self._add(state)
            else:
                self.missing.append(shard)
        # A later run may have planned files that this one never saw. A trial leaves them out.
        if not prepared.is_trial:
            self.missing += sorted(prepared.ledger.planned_shards().keys() - prepared.shards.keys())

    def _add(self, state: ShardState) -> None:
        table = state.table
        assert table
        assert state.table_version
        self.tally.add(table)
        self._classes.add(state.shard, table)
        self._duplicates.add(state.shard, table)
        if self._diff:
            self._diff.add(state.shard, table, state.table_version)
        for producer, (_, receipt) in state.receipts.items():
            column = producer.column
            if column.kind == "text":
                self._truncated[column.name] += len(receipt.truncated)
                rows = receipt.with_unknown_tokens
                self._unknown_tokens[column.name] += len(rows)
                examples = self._keys_with_unknown_tokens[column.name]
                if shown := rows[: _KEYS_SHOWN - len(examples)]:
                    samples = (table.text_rows[row].sample for row in shown)
                    examples += [table.keys[row] for row in samples if row is not None]
            if receipt.sums:
                so_far, stats = self._statistics.get(column.statistics), receipt.sums.as_stats()
                self._statistics[column.statistics] = so_far.merge(stats) if so_far else stats
        caption_content = table.caption_content if self._prepared.recipe.text else None
        contents = {found.record.content for found in state.receipts.values()}
        self._shards[state.shard] = PublishedShard(
            name=state.shard,
            rows=len(table.keys),
            rejected=len(table.rejects),
            content=table.content,
            table=state.table_version,
            stamp=table.stamp,
            caption_content=caption_content,
            other_contents=sorted(contents - {table.content, caption_content}),
            receipts={p.column.name: found.version for p, found in state.receipts.items()},
        )

    def missing_labels(self) -> Iterator[str]:
        count, samples, key = self.tally.unlabelled, self.tally.samples, self.tally.first_unlabelled
        recipe = self._prepared.recipe
        if count and (count < samples or recipe.label_map or recipe.labels):
            yield f"{count} of {samples} samples have no label, such as {key}."

    def rank_classes_again(self) -> bool:
        """Commit new labels for the shards that did not know all classes. Tell whether any did."""
        ranks, shards = self._classes.ranks, self._classes.misranked_shards()
        for shard in shards:
            self._prepared.ledger.tables(shard).commit(self._table(shard).ranked_among(ranks))
        return bool(shards)

    def layout_warnings(self, diff: SnapshotDiff) -> list[str]:
        """Return the warnings about the layout that only reading every byte could give."""
        doubts = self.tally.doubts | self._classes.doubts()
        if (count := self._duplicate_count) > diff.published_duplicates.count():
            first, second = (self._table(s).keys[row] for s, row in self._duplicates.example())
            doubts["duplicates"] = (
                f"{count:,} of {self.tally.samples:,} samples are duplicates, with the same bytes "
                f"as another, as {second} has those of {first}. All are stored, unless `exclude` "
                "leaves some out."
            )
        return late_warnings(doubts, self._prepared.origin)

    @cached_property
    def _duplicate_count(self) -> int:
        """Count the duplicates once, since that sorts the hashes of all samples."""
        return self._duplicates.count()

    def _table(self, shard: str) -> SampleTable:
        return self._prepared.ledger.tables(shard).read(self._shards[shard].table)

    def report_differences(self) -> None:
        """Warn of the samples that other decoding would change. `strict` may make that an error."""
        if counts := dict(self.tally.would_differ.most_common()):
            modality = modality_of(self._prepared.recipe)
            modality.report_differences(counts, self.tally.differing_keys, self.tally.samples)

    def coverage_if_published(self) -> Coverage | None:
        ledger = self._prepared.ledger
        if self.missing or not (version := ledger.published_version()):
            return None
        if ledger.snapshots.newest() != (version, self.snapshot()):
            return None
        return self.coverage(version)

    def warn_of_captions(self) -> None:
        samples, captioned = self.tally.samples, self.tally.captioned
        if captioned < samples and (captioned or self._prepared.recipe.needs_captions):
            logger.warning("%d of %d samples have no caption.", samples - captioned, samples)
        for column, count in (+self._truncated).items():
            logger.warning("%d captions are cut to the max_length of %s.", count, column)
        for column, count in (+self._unknown_tokens).items():
            logger.warning(
                "The tokenizer of %s reads parts of %d captions as its unknown token, such as "
                "those of %s. Captions that differ only there get equal embeddings. Change them, "
                "or use a text encoder whose vocabulary has their characters.",
                column,
                count,
                ", ".join(self._keys_with_unknown_tokens[column]),
            )

    def snapshot(self) -> Snapshot:
        return Snapshot(
            recipe=self._prepared.recipe.recorded(),
            classes=self._classes.names,
            columns=[producer.column for producer in self._prepared.producers],
            shards=list(self._shards.values()),
            statistics={name: Sums.of(stats) for name, stats in self._statistics.items()},
        )

    def coverage(self, snapshot: int | None) -> Coverage:
        return Coverage(
            shards=len(self._shards) + len(self.missing),
            missing=self.missing,
            samples=self.tally.samples,
            rejected=self.tally.rejects.total(),
            would_differ=dict(self.tally.would_differ.most_common()),
            statistics={} if self.missing else self._statistics,
            snapshot=snapshot,
            captioned=self.tally.captioned,
            truncated=dict(self._truncated),
            unknown_tokens=dict(+self._unknown_tokens),
            duplicates=self._duplicate_count,
            buckets=dict(self.tally.buckets.most_common()),
        )
