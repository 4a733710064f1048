"""This module finds a source's files, labels and captions the loose ones, and describes it.

A listing decodes no sample. The pipeline divides the listed files into shards.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from latent_assets.errors import RecipeError, SourceError, abridge
from latent_assets.sources import paths, repa, repeats
from latent_assets.sources.annotating import Annotator
from latent_assets.sources.archives import ArchiveFiles
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.description import Description, Doubt, missing_files
from latent_assets.sources.file_types import words_of
from latent_assets.sources.kinds import ARROW, CIFAR, KINDS, LOOSE, PAIRED, PARQUET
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.labels.finding import LabelFinder
from latent_assets.sources.layout import describing
from latent_assets.sources.layout.inventory import Inventory
from latent_assets.sources.layout.rules import check_rule_names
from latent_assets.sources.partners.finding import PartnerFinder
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.patterns import expand_location, split_folder
from latent_assets.sources.splits import SPLIT_WORDS
from latent_assets.sources.walking import Walk, no_such_split

_NOUNS = {
    "tar": "tar archive",
    "zip": "zip archive",
    PARQUET: "Parquet file",
    ARROW: "Arrow file",
    CIFAR: "CIFAR file",
}


@dataclass(frozen=True)
class Listing:
    """A listing has the files of a source, as paths below its root.

    Attributes:
        origin: The context with which the shards are opened.
        files: The files of each kind in `KINDS`, in torchvision's order.
        dead_links: The links whose targets are missing.
        passed_over_tables: The Parquet, Arrow and CIFAR files that are not read, as they lie
            beside other samples.
    """

    origin: SourceContext
    files: dict[str, list[str]]
    dead_links: list[str]
    passed_over_tables: Sequence[str] = ()

    @property
    def is_paired(self) -> bool:
        """Tell whether the source is a REPA dataset."""
        return PAIRED in self.files

    @property
    def description(self) -> Description:
        return self.origin.description


def list_source(
    source: Sequence[str],
    split: str | None,
    store: str | os.PathLike[str],
    rules: SourceOptions,
    quiet: bool = False,
) -> Listing:
    """List every sample and archive in the source. Leave out the store, if it lies inside.

    The description and its warnings are logged, and under `strict` a warning is raised as an error.
    With `quiet` neither happens, and the caller finds both in the listing's `description`.
    """
    check_rule_names(rules.accept)
    listing = _Lister(source, split, os.fspath(store), rules).listing()
    if not quiet:
        listing.description.log()
        listing.description.warn(rules.strict)
    return listing


class _Lister:
    """A lister takes a source through the walk, partners, labels, captions and the description."""

    def __init__(
        self, source: Sequence[str], split: str | None, store: str, options: SourceOptions
    ) -> None:
        folders = [each.folder for each in options.partners.values() if each.folder]
        named = [*source, store, *options.named_tables, *folders]
        self._paths = dict(zip(named, paths.parse_locations(named), strict=True))
        locations = [self._paths[location] for location in source]
        if split and not any(split_folder(location, split).is_dir() for location in locations):
            options = replace(options, key_filter=replace(options.key_filter, split=split))
            split = None
        self._subfolder, self._options = split, options
        self._parts = [part for location in locations for part in expand_location(location, split)]
        self._root = _common_folder([part.root for part in self._parts])
        self._store = self._paths[store]
        if self._root.resolve() == self._store.resolve():
            raise SourceError(f"the source and the store are both {store}. Choose another store.")

    def listing(self) -> Listing:
        is_repa = repa.are_datasets(self._parts, self._options.content)
        options = replace(self._options, content=repa.FILE_TYPES) if is_repa else self._options
        walk = Walk(self._root, self._store, options)
        for part in self._parts:
            walk.add(repa.both_halves(part) if is_repa else part)
        bases = frozenset(walk.prefix(part.root) for part in self._parts)
        context = SourceContext(self._root, self._options, Classes(()), bases=bases)
        if LOOSE in walk.kinds() and not is_repa:
            walk.add_annotations_around(self._parts, self._subfolder)
        uses_repeats = options.repeats and not is_repa
        switched_off = _leave_out_switched_off(context, walk) if uses_repeats else []
        context, doubts = self._with_partners(context, walk, is_repa)
        names = walk.take_names()
        files = {
            kind: [prefix + name for prefix, some in by_prefix.items() for name in some]
            for kind, by_prefix in names.items()
        }
        if uses_repeats:
            context = replace(context, numbered_bases=repeats.numbered_bases(context, names[LOOSE]))
            repeats.repeats_of(context, names[LOOSE])  # A number over the limit is refused at once.
        inventory = Inventory(context, {} if is_repa else names[LOOSE], others=walk.others)
        inventory.noted |= doubts
        inventory.outside_the_split = walk.outside_the_split
        inventory.read_start = partial(describing.read_start, self._root)
        if is_repa:
            files = {PAIRED: self._pair_repa_files(inventory, files[LOOSE])}
            counts = {"REPA sample": len(files[PAIRED])}
        else:
            self._annotate(inventory, walk, files)
            self._open_archives(inventory, files)
            counts = _count_loose_files(options, files[LOOSE])
            counts |= {_NOUNS.get(kind, kind): len(files[kind]) for kind in files if kind != LOOSE}
        description = describing.describe(inventory, counts, walk.excluded, switched_off)
        context = replace(inventory.context, description=description)
        return Listing(context, files, walk.dead_links, walk.passed_over_tables)

    def _with_partners(
        self, context: SourceContext, walk: Walk, is_repa: bool
    ) -> tuple[SourceContext, dict[str, Doubt]]:
        """Find the loose samples' controls and masks, and take those out of the walk."""
        if not self._options.partners:
            return context, {}
        if is_repa:
            raise RecipeError(
                "the source is a REPA dataset, whose cropped images cannot have controls or a "
                "mask. Name the original images as the source."
            )
        finder = PartnerFinder(context, walk, self._paths, self._store)
        found = finder.find()
        doubt = finder.unread_partners(found)
        return replace(context, partner_files=found), {"unread-partners": doubt} if doubt else {}

    def _pair_repa_files(self, inventory: Inventory, files: Sequence[str]) -> list[str]:
        _refuse_unused_columns(self._options, has_tables=False)
        finder = LabelFinder(inventory.context, sorted(inventory.context.bases), self._subfolder)
        keys, partners = repa.pair_files(files, finder.bases)
        classes = repa.find_labels(finder, partners)
        inventory.context = replace(inventory.context, classes=classes, partners=partners)
        inventory.label_origin, inventory.noted = finder.origin, finder.doubts
        return keys

    def _annotate(self, inventory: Inventory, walk: Walk, files: dict[str, list[str]]) -> None:
        options, samples = self._options, files[LOOSE]
        inventory.archives = [
            key for kind, keys in files.items() if KINDS[kind].is_archive for key in keys
        ]
        if not (files[PARQUET] or ARROW in files or CIFAR in files):
            _refuse_unused_columns(options, has_tables=bool(walk.tables or inventory.archives))
        annotator = Annotator(inventory, walk, samples, self._paths)
        annotator.add_labels(self._subfolder)
        annotator.add_captions(all(part.is_whole_folder for part in self._parts))
        inventory.others.examples += sorted(walk.tables)
        if unread := sorted({*walk.unexplained_tables} - {*inventory.context.captions.tables}):
            inventory.noted["unread-parquet"] = Doubt(
                f"{abridge(unread, 3)} are not read, as the source has other samples. To read "
                "them, name `*.parquet` as the source."
            )
        if walk.unread_datasets:
            inventory.noted["unread-datasets"] = Doubt(
                f"{abridge(sorted(walk.unread_datasets), 3)} are not read, as the source has other "
                "samples. To read them, name their folder or a pattern as the source."
            )
        if walk.missing_files:
            inventory.noted["missing-files"] = missing_files(walk.missing_files)

    def _open_archives(self, inventory: Inventory, files: dict[str, list[str]]) -> None:
        kinds = {key: kind for kind in files if KINDS[kind].is_archive for key in files[kind]}

        context = inventory.context

        def look_into(key: str) -> Inventory | None:
            shard = KINDS[kinds[key]].open(context, [key])
            return shard.peek() if isinstance(shard, ArchiveFiles) else None

        chosen = describing.archives_to_open(self._root, inventory.archives)
        inventory.opened = list(filter(None, map(look_into, chosen)))
        inventory.look_into = look_into
        below = (str(part.name).removeprefix(str(part.root)) for part in self._parts)
        words = (word for name in below for word in words_of(name))
        inventory.named_splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
        self._check_split(inventory)

    def _check_split(self, inventory: Inventory) -> None:
        """Refuse a split that no name has, if every archive has been seen to its end."""
        key_filter, opened = self._options.key_filter, inventory.opened
        if not key_filter.split or inventory.count or len(opened) < len(inventory.archives):
            return
        is_named = any(map(key_filter.is_in_split, inventory.archives))
        if not is_named and all(each.is_whole and not each.count for each in opened):
            raise no_such_split(key_filter.split, self._parts[0].name)


def _leave_out_switched_off(context: SourceContext, walk: Walk) -> list[str]:
    """Leave out the folders with no repeats, such as `0_dog`, and return their prefixes."""
    found = (repeats.repeat_folder(context, prefix) for prefix in walk.folders)
    prefixes = sorted({folder.prefix for folder in found if folder and not folder.repeats})
    walk.leave_out(folders=prefixes)
    if not walk.kinds():
        raise SourceError(
            f"all samples lie in folders with 0 repeats: {abridge(prefixes, 3)}. Rename them, or "
            "set `repeats: false`."
        )
    return prefixes


def _count_loose_files(options: SourceOptions, keys: Sequence[str]) -> dict[str, int]:
    if not options.takes_videos:
        return {f"loose {options.content.plural.removesuffix('s')}": len(keys)}
    videos = sum(map(options.is_video, keys))
    return {"loose video": videos, "loose image": len(keys) - videos}


def _common_folder(folders: Sequence[SourcePath]) -> SourcePath:
    distinct = set(folders)
    for candidate in (folders[0], *folders[0].parents):
        if all(folder.parts[: len(candidate.parts)] == candidate.parts for folder in distinct):
            return candidate
    raise SourceError("the parts of the source must be all on disk, or all in one bucket.")


def _refuse_unused_columns(options: SourceOptions, has_tables: bool) -> None:
    """Refuse the entries of `columns` that nothing could have in a source without Parquet files."""
    named, captions = options.columns.model_dump(exclude_none=True), options.captions
    named.pop("label", None)  # Finding the labels shows whether this column exists.
    if (captions.ending or "json").endswith("json"):
        named.pop("caption", None)
    names_a_table = captions.settings.table or captions.settings.table_names
    if has_tables or names_a_table or not options.finds_labels or not captions.are_read:
        named.pop("key", None)
    if named:
        reason = "the source has no Parquet file"
        if "caption" in named:
            reason += " and `members.caption` names text files"
        raise RecipeError(
            f"columns.{next(iter(named))} would have no effect, as {reason}. Leave it out."
        )
