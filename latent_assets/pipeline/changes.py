"""This module finds how the source and the recipe differ from the published snapshot.

`plan` gives those changes as the reasons for a run's work. Both `plan` and publishing warn of the
changes that would take samples, columns, labels or captions away from the store's readers.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from latent_assets.conventions import is_partner
from latent_assets.errors import DamagedStoreError, abridge, counted
from latent_assets.pipeline.changed_files import Row, changed_files, rows_by_key
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.tallies import ClassTally, DuplicateTally, count_inputs
from latent_assets.sources import NO_LABEL, is_clutter
from latent_assets.sources.repeats import is_switched_off
from latent_assets.store import Column, SampleTable, Snapshot, file_of

_KEYS_SHOWN = 3
_UNDO = "and run again before `gc`; that run encodes nothing."
_NEW_CODE = "this release computes it differently"
_MODEL_NAMES = {
    **dict.fromkeys(["moments", "first_frame", "controls"], "vae"),
    **dict.fromkeys(["text_pooled", "text_mask"], "text"),
    "features": "encoder",
}
_KEYS_OF_CLIPS = ("frames", "fps", "clips", "stride", "count")
_NO_SNAPSHOT = Snapshot(recipe={}, classes=[], columns=[], shards=[], statistics={})
_NO_TABLE = SampleTable(keys=[], labels=[], hashes=[], rejects={}, stamp="", decode="", decoders="")


class SnapshotDiff:
    """A diff compares the shards as they are now, one at a time, with the published snapshot."""

    def __init__(self, prepared: PreparedRecipe) -> None:
        self._prepared = prepared
        newest = prepared.ledger.snapshots.newest()
        self.published = newest.record if newest else _NO_SNAPSHOT
        self.published_shards = {shard.name: shard for shard in self.published.shards}
        self._columns_now = {each.column.name: each.column for each in prepared.producers}
        self._partners = _comparable_partners(self.published.columns, self._columns_now)
        self._video_changes = _video_changes(self.published.recipe, prepared.recipe.recorded())
        self._not_compared = set(prepared.shards)
        self._published_not_compared = set(self.published_shards)
        # These samples left or joined a shard. A key that is in both dicts has only moved.
        self._gone: dict[str, Row] = {}
        self._arrived: dict[str, Row] = {}
        # These counts include the samples whose keys are not kept, or not known.
        self._arrivals = self._gone_unnamed = 0
        self._now_rejected: set[str] = set()
        self._without_caption: list[str] = []
        self._without_further_captions: list[str] = []
        self._labels_before: Counter[int] = Counter()
        self._labels_now: set[int] = set()
        self._classes = ClassTally(prepared.origin.classes.names)
        self._published_ranks = {name: label for label, name in enumerate(self.published.classes)}
        self._relabelled = self._newly_captioned = self._with_other_repeats = 0
        self._first_relabelled = ""
        self.first_changed_file: dict[str, str] = {}
        """Each published shard that has changed has the first of its changed files here."""
        self.published_duplicates = DuplicateTally()
        self.follows_an_upgrade = False
        """This flag is set if a release without rules about the layout read a changed shard."""
        for shard in self.published_shards.keys() - prepared.shards.keys():
            self.add(shard, _NO_TABLE)

    def add(self, shard: str, table: SampleTable, version: int | None = None) -> Counter[str]:
        """Compare a shard's table with the published one, and count its files by kind of change.

        Pass the `version` of a committed table, to avoid reading it again if it is published.
        """
        self._not_compared.discard(shard)
        self._published_not_compared.discard(shard)
        self._classes.add(shard, table)
        if version is None:  # Publishing would rank the classes of a new table among all others.
            table = table.ranked_among(self._published_ranks)
        before = self._published_table(shard, table, version)
        self.published_duplicates.add(shard, before)
        if before.keys and before.doubts is None and table.doubts is not None:
            self.follows_an_upgrade = True
        if self.published_shards:  # A first snapshot cannot lose labels.
            self._labels_before.update(before.labels)
            self._labels_now.update(table.labels)
        return Counter() if before is table else +self._compare(shard, before, table)

    @property
    def added(self) -> int:
        return self._arrivals - len(self._gone.keys() & self._arrived.keys())

    @property
    def removed(self) -> int:
        return len(self._gone.keys() - self._arrived.keys()) + self._gone_unnamed

    @property
    def dropped_columns(self) -> list[str]:
        return [each.name for each in self.published.columns if each.name not in self._columns_now]

    def lost_keys(self) -> list[str]:
        """Return the removed keys, except those whose content reappears under another key."""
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

    def remarks(self) -> list[str]:
        """Describe the changes to the labels, captions and repeats of samples that stay."""
        remarks = []
        if self._relabelled:
            remarks.append(
                f"The labels of {self._relabelled:,} samples differ from the published ones, as "
                f"that of {self._first_relabelled}."
            )
        if self._newly_captioned:
            remarks.append(f"{self._newly_captioned:,} samples that had no caption now have one.")
        if self._with_other_repeats:
            remarks.append(
                f"{self._with_other_repeats:,} samples now have another number of repeats."
            )
        return remarks

    def _published_table(self, shard: str, table: SampleTable, version: int | None) -> SampleTable:
        if not (published := self.published_shards.get(shard)):
            return _NO_TABLE
        if version == published.table and published.describes(table):
            return table
        with suppress(DamagedStoreError):
            found = self._prepared.ledger.tables(shard).read(published.table)
            if published.describes(found):
                return found
        # The published table is lost, so only the number of its rows is known.
        self._gone_unnamed += max(published.rows - len(table.keys), 0)
        self._arrivals += max(len(table.keys) - published.rows, 0)
        return table

    def _compare(self, shard: str, before: SampleTable, table: SampleTable) -> Counter[str]:
        if before is _NO_TABLE and not (self._published_not_compared or self._gone):
            # No removed sample is left to match, so the new shard's keys need not be kept.
            self._arrivals += len(table.keys)
            added = count_inputs(table) - len(table.rejects)
            return Counter({"added": added, "newly rejected": len(table.rejects)})
        self._follow_samples(before, table)
        changed = changed_files(before, table, self._partners, self._video_changes)
        if changed and before is not _NO_TABLE:
            self.first_changed_file[shard] = min(map(min, changed.values()))
        return Counter({kind: len(files) for kind, files in changed.items()})

    def _follow_samples(self, before: SampleTable, table: SampleTable) -> None:
        """Note which samples come and go, and what those that stay gain or lose."""
        old = rows_by_key(before, self._partners)
        for key, row in rows_by_key(table, self._partners).items():
            if not (was := old.pop(key, None)):
                self._arrived[key] = row
                self._arrivals += 1
                continue
            if was.label != row.label:
                self._relabelled += 1
                self._first_relabelled = (
                    self._first_relabelled or f"{key} ({was.label} → {row.label})"
                )
            if row.caption and not was.caption:
                self._newly_captioned += 1
            if was.caption and not row.caption:
                self._without_caption.append(key)
            elif was.further_captions and not row.further_captions:
                self._without_further_captions.append(key)
            if was.repeats != row.repeats:
                self._with_other_repeats += 1
        self._gone |= old
        self._now_rejected.update(key for key in old if {key, file_of(key)} & table.rejects.keys())

    def _lost_samples(self, lost: list[str]) -> Iterator[str]:
        if count := len(lost) + self._gone_unnamed:
            names = f": {abridge(lost, _KEYS_SHOWN)}" if lost else ""
            rejected = len(self._now_rejected.intersection(lost))
            cause = f" The decoder now rejects {rejected:,} of them." if rejected else ""
            recipe, takes = self._prepared.recipe, self._prepared.origin.rules.key_filter.takes
            if left_out := sum(not takes(file_of(key) if recipe.video else key) for key in lost):
                cause += f" The recipe's `exclude` or `split` leaves out {left_out:,} of them."
            if in_bins := sum(map(is_clutter, lost)):
                cause += f" Bins and caches are now ignored, and {in_bins:,} of them lie in one."
            if unrepeated := sum(is_switched_off(self._prepared.origin, key) for key in lost):
                cause += f" Under `repeats`, {unrepeated:,} of them lie in a folder with 0 repeats."
            changed = "the recipe" if left_out or unrepeated else "the files"
            further = [f"`{key}`" for key in ("views", "controls", "mask") if getattr(recipe, key)]
            if rejected and further:
                changed = f"the files or the recipe's {' and '.join(further)}"
            if self._video_changes:
                cause += f" The recipe cuts other clips ({'; '.join(self._video_changes)})."
                changed = "the recipe"
            if self._not_compared:
                cause += " They may be among the new files, not all of which have been read."
            yield (
                f"The store had {self.published.rows:,} samples, and the new snapshot lacks "
                f"{count:,} of them{names}.{cause} To undo that, restore {changed} {_UNDO}"
            )

    def _lost_columns(self) -> Iterator[str]:
        if dropped := self.dropped_columns:
            yield (
                f"The new snapshot lacks the published {abridge(dropped, 10)}, as the recipe no "
                f"longer asks for that. To undo it, restore the recipe {_UNDO}"
            )
        replaced, changes = [], dict[str, None]()
        for before in self.published.columns:
            after = self._columns_now.get(before.name, before)
            if found := [why for why in setting_changes(before, after) if why != _NEW_CODE]:
                replaced.append(before.name)
                changes |= dict.fromkeys(found)
        if replaced:
            yield (
                f"The new snapshot replaces the published {abridge(replaced, 10)} "
                f"({abridge(changes, separator='; ')}). To undo that, restore the recipe {_UNDO} "
                "To keep both, give each recipe a store of its own."
            )

    def _lost_labels(self, lost: list[str]) -> Iterator[str]:
        staying = self._labels_before - Counter(self._gone[key].label for key in lost)
        before, now = len(staying.keys() - {NO_LABEL}), len(self._labels_now - {NO_LABEL})
        labels = self._classes.ranks
        old_names = dict(enumerate(self.published.classes))
        vanished = {label: name for label, name in old_names.items() if name not in labels}
        advice = (
            "Unless `labels` says otherwise, a label comes from the first level of folders below "
            f"the source. To undo that, restore the layout, or set `labels.level`, {_UNDO}"
        )
        if before and 2 * now <= before and not self._not_compared:
            yield f"The number of different labels falls from {before:,} to {now:,}. {advice}"
        elif merged := self._merged_classes(vanished):
            yield f"The samples of the classes {abridge(merged)} now share labels. {advice}"
        moved = [
            f"{name} {label} → {labels[name]}"
            for label, name in old_names.items()
            if labels.get(name, label) != label
        ]
        if moved and (self._prepared.origin.classes.names or not self._not_compared):
            yield self._why_labels_moved(abridge(moved), list(vanished.values()))

    def _why_labels_moved(self, moves: str, vanished: list[str]) -> str:
        """Blame the folders only if neither this release nor the recipe explains the new labels."""
        excludes, classes = self._prepared.origin.rules.key_filter.excludes, self._classes.names
        if bins := [name for name in vanished if is_clutter(f"{name}/")]:
            return (
                f"An earlier release took {abridge(bins)} for a class. Bins and caches are now "
                f"ignored, so labels change: {moves}. To keep the old ones, give a `label_map` "
                f"{_UNDO}"
            )
        is_excluded = any(excludes(f"{name}/") for name in vanished)
        if is_excluded or {*classes} == {*self.published.classes}:
            return (
                f"The recipe now numbers the classes in another way: {moves}. To undo that, "
                f"restore the recipe {_UNDO}"
            )
        return (
            f"The class folders changed, and labels with them: {moves}. To undo that, restore the "
            f"folders {_UNDO}"
        )

    def _merged_classes(self, vanished: Mapping[int, str]) -> list[str]:
        """Name the vanished classes whose samples now share a label."""
        # Duplicate files are skipped, since their former class is ambiguous.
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
        if keys := self._without_further_captions:
            yield (
                f"The new snapshot has only one caption for {counted(len(keys), 'sample')} that "
                f"had several, such as {keys[0]}. To undo that, restore the captions or "
                f"`captions.several` {_UNDO}"
            )


def _comparable_partners(published: list[Column], now: Mapping[str, Column]) -> list[str]:
    """Return the partners that are cut as before, so that another hash means another picture."""
    kept = (old for old in published if old.fingerprint == now.get(old.name, old).fingerprint)
    return sorted({old.input for old in kept if old.name in now and is_partner(old.input)})


def _video_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """List how two recorded recipes differ in the keys that decide a video's clips."""
    if not (before.get("video") and after.get("video")):
        return []
    changes = dict(_differences(before["video"], after["video"]))
    return [f"video.{key} {changes[key]}" for key in _KEYS_OF_CLIPS if key in changes]


def _captioned(rows: Mapping[str, Row]) -> dict[str, Row]:
    return {key: row for key, row in rows.items() if row.caption}


def _without_successor(gone: Mapping[str, Row], arrived: Mapping[str, Row]) -> list[str]:
    """Return the keys of `gone` for which `arrived` has neither the key nor the bytes."""
    unmatched = Counter(row.pictures for key, row in arrived.items() if key not in gone)
    keys = []
    for key in (key for key in gone if key not in arrived):
        unmatched[gone[key].pictures] -= 1
        if unmatched[gone[key].pictures] < 0:
            keys.append(key)
    return keys


def setting_changes(before: Column, after: Column) -> list[str]:
    """List how a column's settings have changed, in the recipe's words: `image.size 256 → 512`."""
    if before.is_imported != after.is_imported:
        return ["imported → encoded" if before.is_imported else "encoded → imported"]
    changes = dict(_differences(before.settings, after.settings))
    # Omit the model settings that changed only as a result of new weights or a new crop size.
    follows = "model." if "model.weights" in changes else "model.pixels."
    causes = {"model.weights", "image.size", "video.size"}
    section = _MODEL_NAMES.get(after.kind, after.name.partition("/")[0])
    reasons = []
    for name, change in changes.items():
        if name == "model.weights":
            old, new = before.conventions["model"], after.conventions["model"]
            replaced = f"{section}.model {old} → {new}"
            reasons.append(f"the weights of {new} changed" if old == new else replaced)
        elif name.endswith("code_version"):
            reasons.append(_NEW_CODE)
        elif name.startswith("model.source.") and "model.weights" not in changes:
            reasons.append(f"the code of {name.removeprefix('model.source.')} changed")
        elif not (name.startswith(follows) and changes.keys() & causes):
            reasons.append(f"{name.replace('model.', f'{section}.', 1)} {change}")
    return [_with_the_recipes_key(reason, after) for reason in reasons]


def _with_the_recipes_key(reason: str, column: Column) -> str:
    """Name the section of the recipe in which this column's crop, or its fit, is set."""
    if column.view:
        return re.sub(r"^image\.", f"views.{column.view}.", reason)
    if column.is_of_video:
        return re.sub(r"^image\.", "video.", reason)
    if column.kind == "controls":
        own_keys = r"^(fit |image\.)" if column.conventions["fit"] == "own" else r"^(fit )"
        return re.sub(own_keys, rf"controls.{column.name.partition('/')[2]}.\1", reason)
    return reason


def _differences(
    before: dict[str, Any], after: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    for key in before | after:
        old, new = before.get(key, "unset"), after.get(key, "unset")
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield prefix + key, f"{old} → {new}"
