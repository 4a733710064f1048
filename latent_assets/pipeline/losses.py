"""Finds what a new snapshot would take away from the readers of the published one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.pipeline.estimate.reasons import NEW_CODE, setting_changes
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.sources import NO_LABEL
from latent_assets.store import SampleTable

_KEYS_SHOWN = 3
_UNDO = "and run again before `gc`; that run encodes nothing."


class _Row(NamedTuple):
    content: str
    label: int
    has_caption: bool


class Comparison:
    """Compares the shards as they are now, one at a time, with the published snapshot."""

    def __init__(self, prepared: PreparedRecipe) -> None:
        self._prepared = prepared
        newest = prepared.ledger.snapshots.newest()
        self.published = newest.record if newest else None
        self._shards = {shard.name: shard for shard in newest.record.shards} if newest else {}
        self._not_compared = set(prepared.shards)
        self._awaited = set(self._shards)
        """These published shards have not been compared yet."""
        self._arrivals = 0
        self._arrived: dict[str, _Row] = {}
        """This has those of the new samples that may only have moved, by their keys."""
        self._gone: dict[str, _Row] = {}
        """This has each sample that has left its shard, by its key."""
        self._gone_unnamed = 0
        """This counts the samples that have left a shard whose published table is damaged."""
        self._now_rejected: set[str] = set()
        self._without_caption: list[str] = []
        self._labels_before: Counter[int] = Counter()
        self._labels_now: set[int] = set()
        for shard in self._shards.keys() - prepared.shards.keys():
            self.add(shard, None)

    def add(
        self, shard: str, table: SampleTable | None, version: int | None = None
    ) -> SampleTable | None:
        """Take in a shard's table, and return the published one.

        `version` is the table's, if it has been committed. It saves reading the same table again.
        """
        self._not_compared.discard(shard)
        self._awaited.discard(shard)
        before = self._published_table(shard, table, version)
        self._labels_before.update(before.labels if before else ())
        self._labels_now.update(table.labels if table else ())
        if before is not table:
            self._compare_rows(before, table)
        return before

    @property
    def added(self) -> int:
        return self._arrivals - len(self._gone.keys() & self._arrived.keys())

    @property
    def removed(self) -> int:
        return len(self._gone.keys() - self._arrived.keys()) + self._gone_unnamed

    @property
    def dropped_columns(self) -> list[str]:
        kept = {producer.column.name for producer in self._prepared.producers}
        before = self.published.columns if self.published else []
        return [column.name for column in before if column.name not in kept]

    def lost_keys(self) -> list[str]:
        """Return the keys that have gone, and whose bytes have not come back under another key."""
        return _without_successor(self._gone, self._arrived)

    def losses(self) -> list[str]:
        """Describe each kind of loss, and how to undo it."""
        lost = self.lost_keys()
        return [
            *self._lost_samples(lost),
            *self._lost_columns(),
            *self._lost_labels(lost),
            *self._lost_captions(lost),
        ]

    def _published_table(
        self, shard: str, table: SampleTable | None, version: int | None
    ) -> SampleTable | None:
        if not (published := self._shards.get(shard)):
            return None
        if table and version == published.table and published.describes(table):
            return table
        with suppress(DamagedStoreError):
            found = self._prepared.ledger.tables(shard).read(published.table)
            if published.describes(found):
                return found
        # The published table is lost, so only the number of its rows is known.
        rows = len(table.keys) if table else 0
        self._gone_unnamed += max(published.rows - rows, 0)
        self._arrivals += max(rows - published.rows, 0)
        return table

    def _compare_rows(self, before: SampleTable | None, table: SampleTable | None) -> None:
        if table and not (before or self._awaited or self._gone):
            # It is certain by now that no sample has gone, so a new shard is only counted.
            self._arrivals += len(table.keys)
            return
        old, new = _rows_by_key(before), _rows_by_key(table)
        self._gone |= {key: row for key, row in old.items() if key not in new}
        self._now_rejected |= old.keys() & table.rejects.keys() if table else set()
        arrived = {key: row for key, row in new.items() if key not in old}
        self._arrivals += len(arrived)
        self._arrived |= arrived
        had_one = _captioned(old)
        self._without_caption += [
            key for key, row in new.items() if key in had_one and not row.has_caption
        ]

    def _lost_samples(self, lost: list[str]) -> Iterator[str]:
        if self.published and (count := len(lost) + self._gone_unnamed):
            names = f": {abridge(lost, _KEYS_SHOWN)}" if lost else ""
            rejected = len(self._now_rejected.intersection(lost))
            cause = f" The decoder now rejects {rejected:,} of them." if rejected else ""
            if self._not_compared:
                cause += " They may be among the new files, not all of which have been read."
            yield (
                f"The store had {self.published.rows:,} samples, and the new snapshot lacks "
                f"{count:,} of them{names}.{cause} To undo that, restore the files {_UNDO}"
            )

    def _lost_columns(self) -> Iterator[str]:
        if dropped := self.dropped_columns:
            yield (
                f"The new snapshot lacks the published {abridge(dropped, 10)}, as the recipe no "
                f"longer asks for that. To undo it, restore the recipe {_UNDO}"
            )
        now = {producer.column.name: producer.column for producer in self._prepared.producers}
        replaced, changes = [], dict[str, None]()
        for before in self.published.columns if self.published else ():
            after = now.get(before.name, before)
            if found := [why for why in setting_changes(before, after) if why != NEW_CODE]:
                replaced.append(before.name)
                changes |= dict.fromkeys(found)
        if replaced:
            yield (
                f"The new snapshot replaces the published {abridge(replaced, 10)} "
                f"({abridge(changes, separator='; ')}). To undo that, restore the recipe {_UNDO} "
                "To keep both, give each recipe a store of its own."
            )

    def _lost_labels(self, lost: list[str]) -> Iterator[str]:
        of_those_that_stay = self._labels_before - Counter(self._gone[key].label for key in lost)
        before = len(of_those_that_stay.keys() - {NO_LABEL})
        now = len(self._labels_now - {NO_LABEL})
        advice = (
            "A sample's label comes from the first level of folders below the source. To undo "
            f"that, restore the layout, or name the classes' parent as the source, {_UNDO}"
        )
        if before and 2 * now <= before and not self._not_compared:
            yield f"The number of different labels falls from {before:,} to {now:,}. {advice}"
        elif merged := self._merged_classes():
            yield f"The samples of the classes {abridge(merged)} now share labels. {advice}"
        labels = {name: label for label, name in enumerate(self._prepared.origin.classes.names)}
        moved = [
            f"{name} {label} → {labels[name]}"
            for label, name in enumerate(self.published.classes if self.published else ())
            if labels.get(name, label) != label
        ]
        if moved:
            yield (
                f"The class folders changed, and labels with them: {abridge(moved)}. To undo that, "
                f"restore the folders {_UNDO}"
            )

    def _merged_classes(self) -> list[str]:
        """Name the classes whose folders are gone, and whose samples have joined each other."""
        names = self.published.classes if self.published else []
        kept = set(self._prepared.origin.classes.names)
        vanished = {label: name for label, name in enumerate(names) if name not in kept}
        # Bytes that were in two places do not tell which class they have come from.
        copies = Counter(row.content for row in self._gone.values())
        former_class = {
            row.content: vanished[row.label]
            for row in self._gone.values()
            if row.label in vanished and copies[row.content] == 1
        }
        by_label = defaultdict(set)
        for row in self._arrived.values():
            if row.content in former_class:
                by_label[row.label].add(former_class[row.content])
        return sorted({name for group in by_label.values() if len(group) > 1 for name in group})

    def _lost_captions(self, lost: list[str]) -> Iterator[str]:
        unmatched = _without_successor(_captioned(self._gone), _captioned(self._arrived))
        if keys := self._without_caption + sorted({*unmatched} - {*lost}):
            yield (
                f"The new snapshot lacks {len(keys):,} of the published captions, those of "
                f"{abridge(keys, _KEYS_SHOWN)}. To undo that, restore the captions {_UNDO}"
            )


def _rows_by_key(table: SampleTable | None) -> dict[str, _Row]:
    if not table:
        return {}
    rows = map(_Row, table.hashes, table.labels, map(bool, table.all_captions))
    return dict(zip(table.keys, rows, strict=True))


def _captioned(rows: Mapping[str, _Row]) -> dict[str, _Row]:
    return {key: row for key, row in rows.items() if row.has_caption}


def _without_successor(gone: Mapping[str, _Row], arrived: Mapping[str, _Row]) -> list[str]:
    """Return the keys of `gone` for which `arrived` has neither the key nor the bytes."""
    unmatched = Counter(row.content for key, row in arrived.items() if key not in gone)
    keys = []
    for key in (key for key in gone if key not in arrived):
        unmatched[gone[key].content] -= 1
        if unmatched[gone[key].content] < 0:
            keys.append(key)
    return keys
