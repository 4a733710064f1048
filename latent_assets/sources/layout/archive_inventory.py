"""This module takes the inventory of a tar or a zip archive, as its members go by."""

import posixpath
from collections import Counter
from collections.abc import Collection
from itertools import chain
from typing import Literal

from latent_assets.errors import UnreadableError, abridge
from latent_assets.sources import repeats
from latent_assets.sources.captions.pairing import sidecar_stems
from latent_assets.sources.captions.parsing import CAPTION_FIELDS, CAPTION_LISTS
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import Member
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import OtherFiles, is_clutter, suffix_of
from latent_assets.sources.labels import ranking
from latent_assets.sources.layout.inventory import (
    FILES_OPENED,
    START_BYTES,
    Inventory,
    by_folder,
    has_a_tables_name,
    split_key,
)
from latent_assets.sources.selection import OutsideTheSplit

Role = Literal["sample", "label", "table", "caption", "near miss", "other"]
"""A near miss ends in `members.sample`, but has more than that after its first dot."""

_MAX_STARTS = 32


class MemberInventory:
    """This class notes the members that are not samples, and keeps the first bytes of a few."""

    def __init__(self, context: SourceContext, archive: str) -> None:
        self._context = context
        self._archive = archive
        self.others = OtherFiles()
        self._keys_by_role: dict[Role, list[str]] = {
            "label": [],
            "table": [],
            "caption": [],
            "near miss": [],
        }
        self._starts: dict[str, bytes] = {}
        self._starts_by_suffix: Counter[str] = Counter()
        self.noted: dict[str, Doubt] = {}
        self.outside_the_split = OutsideTheSplit()

    def add(self, key: str, member: Member, role: Role) -> Member:
        """Note a member, and return it in a form that can still be read."""
        if role == "sample":
            return member
        if is_clutter(member.name):
            self.others.counts[suffix_of(key)] += 1
            return member
        if role == "other":
            self.others.add(*split_key(key))
        elif role != "label" or not self._keys_by_role[role]:
            self._keys_by_role[role].append(key)
        if role == "label" or not self._wants_start_of(key, role):
            return member
        chunks = member.chunks()
        try:
            first = next(chunks, b"")
        except UnreadableError:
            return member
        self._starts[key] = first[:START_BYTES]
        self._starts_by_suffix[suffix_of(key)] += 1
        return member._replace(read=lambda: chain([first], chunks))

    def finish(self, keys: Collection[str], is_whole: bool) -> Inventory:
        """Return the inventory of an archive that has these samples."""
        context, by_role = self._context, self._keys_by_role
        inventory = Inventory(
            context,
            by_folder(keys),
            self._archive,
            self.others,
            is_whole=is_whole,
            noted=self.noted,
            outside_the_split=self.outside_the_split,
        )
        inventory.read_start = lambda key: self._starts.get(key, b"")
        self._pair_captions(inventory, keys)
        self.others.examples += by_role["table"]
        inventory.label_origin = self._label_origin(inventory, keys)
        inventory.caption_origin = self._caption_origin(inventory)
        if names := list(map(posixpath.basename, by_role["near miss"])):
            self.noted["member-names"] = Doubt(
                f"{abridge(names, 3)} in {self._archive} are no samples, as a member's name starts "
                "at the first dot."
            )
        return inventory

    def _wants_start_of(self, key: str, role: Role) -> bool:
        is_likely_table = role == "table" or has_a_tables_name(posixpath.basename(key))
        limit = 2 * FILES_OPENED if is_likely_table else FILES_OPENED
        return self._starts_by_suffix[suffix_of(key)] < limit and len(self._starts) < _MAX_STARTS

    def _pair_captions(self, inventory: Inventory, keys: Collection[str]) -> None:
        rules, files = self._context.rules.captions, self._keys_by_role["caption"]
        stems = sidecar_stems(keys, rules) if files else set()
        sidecars, unpaired = list[str](), list[str]()
        for file in files:
            ending = next(
                end for end in rules.endings(in_archive=True) if file.lower().endswith(end)
            )
            if file[: -len(ending)] in stems:
                if len(sidecars) < _MAX_STARTS or file in self._starts:
                    sidecars.append(file)
                continue
            self.others.add(*split_key(file))
            if ending != ".json":
                unpaired.append(file)
        inventory.sidecars, inventory.unpaired = sidecars, unpaired

    def _label_origin(self, inventory: Inventory, keys: Collection[str]) -> str | None:
        options = self._context.rules
        if not options.finds_labels or options.columns.label:
            return ranking.named_origin(options)
        if labels := self._keys_by_role["label"]:
            return f"members such as {posixpath.basename(labels[0])}"
        for records in inventory.own_records:
            if records.kind == "metadata" and "label" in map(str.lower, records.columns):
                return f"{posixpath.basename(records.name)} in the archives"
        if repeats.classes_of(self._context, keys):
            return "the numbered folders"
        return "the synsets in the keys" if ranking.synsets_in(keys) else None

    def _caption_origin(self, inventory: Inventory) -> str | None:
        rules = self._context.rules.captions
        if self._context.caption_table:
            return self._context.caption_table.name
        if texts := [file for file in inventory.sidecars if not file.lower().endswith(".json")]:
            return f"{suffix_of(texts[0])} members"
        tables = [
            key for key in self._keys_by_role["table"] if rules.is_table(posixpath.basename(key))
        ]
        if not all(map(rules.is_metadata, tables)):
            return f"{rules.settings.table_names or CAPTION_LISTS} in the archives"
        wanted = {rules.field.lower()} if rules.field else set(CAPTION_FIELDS)
        for records in inventory.own_records:
            is_read = inventory.sidecars if records.kind == "sidecars" else records.name in tables
            if is_read and wanted.intersection(map(str.lower, records.columns)):
                name = posixpath.basename(records.name)
                return ".json members" if records.kind == "sidecars" else f"{name} in the archives"
        return None
