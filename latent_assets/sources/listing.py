"""Finds the source's files and the labels of the loose ones, without opening a sample."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from latent_assets.errors import RecipeError, SourceError, abridge
from latent_assets.sources import repa
from latent_assets.sources.captioning import (
    caption_files_around,
    find_captions,
)
from latent_assets.sources.kinds import KINDS, LOOSE, PAIRED, PARQUET
from latent_assets.sources.labelling import Labeller
from latent_assets.sources.locations import expand
from latent_assets.sources.origin import SourceContext, SourceOptions
from latent_assets.sources.remote_paths import SourcePath, places_of
from latent_assets.sources.walk import Walk
from latent_assets.strictness import warn_or_refuse

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    origin: SourceContext
    files: dict[str, list[str]]
    """Paths below the root, by kind, in torchvision's order."""
    dead_links: list[str]
    passed_over_tables: Sequence[str] = ()
    """The Parquet files that lie beside other samples."""

    @property
    def is_paired(self) -> bool:
        """Whether it is a REPA dataset."""
        return PAIRED in self.files


def list_source(
    source: Sequence[str], split: str | None, store: str | os.PathLike[str], rules: SourceOptions
) -> Listing:
    """Every sample and archive in the source. `store` is left out, should it lie inside."""
    *named, left_out = places_of([*source, os.fspath(store)])
    locations = [location for place in named for location in expand(place, split)]
    root = _common_folder([location.root for location in locations])
    if root.resolve() == left_out.resolve():
        raise SourceError(f"the source and the store are both {store}. Choose another store.")
    is_repa = repa.are_datasets(locations, rules.content)
    content = repa.CONTENT if is_repa else rules.content
    walk = Walk(root, left_out, content, rules.captions.is_loose_caption_file)
    for location in locations:
        walk.add(repa.both_sets(location) if is_repa else location)
    if walk.skipped:
        logger.info("Skipped, being neither %s nor archives: %s.", content.plural, walk.skipped)
    if walk.ignored_tables:
        warn_or_refuse(
            f"{abridge(walk.ignored_tables, 3)} are not read, as the source has other samples. "
            "To read them, name `*.parquet`.",
            strict=rules.strict,
        )
    bases = {walk.prefix(location.root) for location in locations}
    files = walk.files()
    if not files[PARQUET]:
        _refuse_columns(rules)
    labeller = Labeller(root, bases, split, rules)
    if is_repa:
        keys, partners = repa.pair(files[LOOSE], bases)
        origin = SourceContext(root, rules, labeller.of_pairs(partners), partners)
        return Listing(origin, {PAIRED: keys}, walk.dead_links)
    archives = [name for kind, names in files.items() if KINDS[kind].is_archive for name in names]
    classes = labeller.of_files(files[LOOSE], archives, walk.folders)
    if rules.captions.are_read and files[LOOSE]:
        walk.caption_files.update(caption_files_around(root, locations, split, rules.captions))
    captions = find_captions(root, files[LOOSE], walk.caption_files, rules.captions)
    origin = SourceContext(root, rules, classes, captions=captions)
    return Listing(origin, files, walk.dead_links, walk.passed_over_tables)


def _refuse_columns(rules: SourceOptions) -> None:
    """Those that only a Parquet file could have."""
    named = rules.columns.model_dump(exclude_none=True)
    if (rules.members.caption or "json").endswith("json"):
        named.pop("caption", None)
    if named:
        raise RecipeError(
            f"columns.{next(iter(named))} would have no effect, as the source has no Parquet file"
            f"{' and `members.caption` names text files' * ('caption' in named)}. Leave it out."
        )


def _common_folder(folders: Sequence[SourcePath]) -> SourcePath:
    distinct = set(folders)
    for candidate in (folders[0], *folders[0].parents):
        if all(folder.parts[: len(candidate.parts)] == candidate.parts for folder in distinct):
            return candidate
    raise SourceError("the parts of the source must be all on disk, or all in one bucket.")
