"""Merges the shards' statistics and switches readers to a new snapshot, if the store is whole."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from latent_assets.errors import RunError
from latent_assets.pipeline.losses import Comparison
from latent_assets.pipeline.preparation import listed_again
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.rejects import RejectTally
from latent_assets.pipeline.reports import Coverage
from latent_assets.pipeline.shard_state import ShardState
from latent_assets.sources import NO_LABEL, Stamp
from latent_assets.statistics import ChannelStats
from latent_assets.store import (
    PublishedShard,
    Snapshot,
    Sums,
)
from latent_assets.strictness import warn_or_refuse

logger = logging.getLogger(__name__)

_KEYS_SHOWN = 3


@dataclass(frozen=True)
class Withheld(Coverage):
    """The coverage of a finished trial that was not published, as the store holds more."""

    reason: str

    @property
    def complete(self) -> bool:
        return False

    def describe(self) -> str:
        return self.reason


def publish(prepared: PreparedRecipe, stamps: Mapping[str, Stamp] | None = None) -> Coverage:
    """Publish a snapshot if every shard is current. Only records are read, and no arrays.

    If the caller has just found every shard current, its `stamps` spare a second quick check of the
    files. They can only show that the published snapshot stands; a new one never rests on them.
    """
    with prepared.lease:
        coverage = None
        if stamps and stamps.keys() >= prepared.shards.keys():
            coverage = published_coverage(prepared, stamps)
        # The loser of a race surveys again, so that it cannot publish an older view last.
        while not coverage:
            coverage = _try_to_publish(prepared)
        if coverage.snapshot:
            prepared.ledger.snapshots.confirm(coverage.snapshot)
    if coverage.complete and coverage.would_differ:
        logger.warning(
            "`decode: plain` stores %s of %s images otherwise than a viewer shows them (%s). "
            "`decode: corrected` mends that, but departs from the published recipes.",
            f"{sum(coverage.would_differ.values()):,}",
            f"{coverage.samples:,}",
            ", ".join(f"{why}: {count:,}" for why, count in coverage.would_differ.items()),
        )
    return coverage


def published_coverage(
    prepared: PreparedRecipe, stamps: Mapping[str, Stamp] | None = None
) -> Coverage | None:
    """None unless the published snapshot is what `publish` would make. It writes nothing."""
    if not (version := prepared.ledger.published_version()):
        return None
    survey = _Survey(prepared, stamps or {})
    is_current = not survey.missing and prepared.ledger.snapshots.newest() == (
        version,
        survey.snapshot(),
    )
    return survey.coverage(version) if is_current else None


def _try_to_publish(leaseholder: PreparedRecipe) -> Coverage | None:
    version = leaseholder.ledger.snapshots.next_version()
    # The job's listing may be hours old, and a later run may have published a newer one since.
    prepared = listed_again(leaseholder) if version > 1 else leaseholder
    comparison = Comparison(prepared)
    survey = _Survey(prepared, {}, comparison)
    if survey.missing:
        return survey.coverage(snapshot=None)
    if reason := prepared.why_withheld():
        return Withheld(**vars(survey.coverage(snapshot=None)), reason=reason)
    survey.check_rejects()
    snapshot = survey.snapshot()
    if prepared.ledger.snapshots.newest() == (version - 1, snapshot):
        return survey.coverage(version - 1)
    doubts = [*comparison.losses(), *survey.missing_labels()]
    warn_or_refuse(*doubts, strict=prepared.recipe.strict, error=RunError)
    leaseholder.lease.renew()
    if not prepared.ledger.snapshots.create(version, snapshot):
        return None
    survey.warn_of_captions()
    return replace(
        survey.coverage(version),
        added=comparison.added,
        removed=comparison.removed,
        dropped_columns=comparison.dropped_columns,
    )


class _Survey:
    def __init__(
        self,
        prepared: PreparedRecipe,
        stamps: Mapping[str, Stamp],
        comparison: Comparison | None = None,
    ) -> None:
        self._prepared = prepared
        self._shards: list[PublishedShard] = []
        self._statistics: dict[str, ChannelStats] = {}
        self._rejects = RejectTally()
        self._would_differ: Counter[str] = Counter()
        self._buckets: Counter[str] = Counter()
        self._truncated: Counter[str] = Counter()
        self._unknown_tokens: Counter[str] = Counter()
        self._keys_with_unknown_tokens: dict[str, list[str]] = defaultdict(list)
        self._captioned = self._unlabelled = 0
        self._first_unlabelled: str | None = None
        self.missing = []

        def current_state(shard: str) -> ShardState | None:
            state = ShardState.find(prepared, shard, prepared.producers, stamps.get(shard), True)
            return state if state.is_current else None

        states = prepared.ledger.files.map(current_state, prepared.shards)
        for shard, state in zip(prepared.shards, states, strict=True):
            if not state:
                self.missing.append(shard)
                continue
            self._add(state)
            if comparison:
                comparison.add(shard, state.table, state.table_version)
        # A later run may have planned files that this one never saw. A trial leaves them out.
        if not prepared.is_trial:
            self.missing += sorted(prepared.ledger.planned_shards().keys() - prepared.shards.keys())
        self._samples = sum(shard.rows for shard in self._shards)

    def check_rejects(self) -> None:
        if objection := self._rejects.objection(self._samples, self._prepared.recipe.max_rejected):
            raise RunError(objection)

    def missing_labels(self) -> Iterator[str]:
        expects_labels = self._unlabelled < self._samples or self._prepared.recipe.label_map
        if self._unlabelled and expects_labels:
            yield (
                f"{self._unlabelled} of {self._samples} samples have no label, "
                f"such as {self._first_unlabelled}."
            )

    def warn_of_captions(self) -> None:
        if (missing := self._samples - self._captioned) and (
            self._captioned or self._prepared.recipe.needs_captions
        ):
            logger.warning("%d of %d samples have no caption.", missing, self._samples)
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
            classes=self._prepared.origin.classes.names,
            columns=[producer.column for producer in self._prepared.producers],
            shards=self._shards,
            statistics={name: Sums.of(stats) for name, stats in self._statistics.items()},
        )

    def coverage(self, snapshot: int | None) -> Coverage:
        return Coverage(
            shards=len(self._shards) + len(self.missing),
            missing=self.missing,
            samples=self._samples,
            rejected=self._rejects.total,
            would_differ=dict(self._would_differ.most_common()),
            statistics={} if self.missing else self._statistics,
            snapshot=snapshot,
            captioned=self._captioned,
            truncated=dict(self._truncated),
            unknown_tokens=dict(+self._unknown_tokens),
            buckets=dict(self._buckets.most_common()),
        )

    def _add(self, state: ShardState) -> None:
        shard, table = state.shard, state.table
        assert table
        assert state.table_version
        receipts = [(producer.column, receipt) for producer, receipt in state.receipts.items()]
        for column, receipt in receipts:
            if column.name.startswith("text/"):
                self._truncated[column.name] += len(receipt.record.truncated)
                rows = receipt.record.with_unknown_tokens
                self._unknown_tokens[column.name] += len(rows)
                examples = self._keys_with_unknown_tokens[column.name]
                examples += [table.keys[row] for row in rows[: _KEYS_SHOWN - len(examples)]]
            if sums := receipt.record.sums:
                so_far, stats = self._statistics.get(column.statistics), sums.as_stats()
                self._statistics[column.statistics] = so_far.merge(stats) if so_far else stats
        if unlabelled := table.labels.count(NO_LABEL):
            self._unlabelled += unlabelled
            self._first_unlabelled = (
                self._first_unlabelled or table.keys[table.labels.index(NO_LABEL)]
            )
        self._would_differ.update(table.would_differ.values())
        self._buckets += table.buckets
        self._captioned += sum(map(bool, table.captions))
        self._rejects.add(table.rejects)
        self._shards.append(
            PublishedShard(
                name=shard,
                rows=len(table.keys),
                rejected=len(table.rejects),
                content=table.content,
                table=state.table_version,
                stamp=table.stamp,
                caption_content=table.caption_content if self._prepared.recipe.text else None,
                receipts={column.name: receipt.version for column, receipt in receipts},
            )
        )
