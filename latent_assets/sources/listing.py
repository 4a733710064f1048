"""Finds the source's files and the labels of the loose ones, without opening a sample."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from latent_assets.errors import SourceError, abridge
from latent_assets.sources import repa
from latent_assets.sources.classes import Classes, find_classes
from latent_assets.sources.contract import NO_LABEL
from latent_assets.sources.kinds import KINDS, LOOSE, PAIRED
from latent_assets.sources.labels import DATASET_JSON, listed_labels
from latent_assets.sources.locations import expand
from latent_assets.sources.origin import Origin, Rules
from latent_assets.sources.walk import Walk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    origin: Origin
    files: dict[str, list[str]]
    """Paths below the root, by kind, in torchvision's order."""
    dead_links: list[str]

    @property
    def is_paired(self) -> bool:
        """Whether it is a REPA dataset."""
        return PAIRED in self.files


def list_source(source: Sequence[str], split: str | None, store: Path, rules: Rules) -> Listing:
    """Every sample and archive in the source. `store` is left out, should it lie inside."""
    locations = [location for named in source for location in expand(named, split)]
    root = Path(os.path.commonpath([location.root for location in locations]))
    if root.resolve() == store.resolve():
        raise SourceError(f"the source and the store are both {store}. Choose another store.")
    is_repa = repa.are_datasets(locations, rules.content)
    walk = Walk(root, store, repa.CONTENT if is_repa else rules.content)
    for location in locations:
        walk.add(repa.both_sets(location) if is_repa else location)
    if walk.skipped:
        logger.info("Skipped, being neither %s nor archives: %s.", walk.plural, walk.skipped)
    bases = {walk.prefix(location.root) for location in locations}
    files = {kind: sorted(found, key=_torchvision_order) for kind, found in walk.files.items()}
    if not is_repa:
        origin = Origin(root, rules, _label(root, bases, files, walk.folders, rules))
        return Listing(origin, files, walk.dead_links)
    keys, partners = repa.pair(files[LOOSE], bases)
    label_folders = {f"{base}{repa.MOMENTS}/" for base in bases}
    classes = Classes((), by_key=_read_labels(root, label_folders, rules)[1])
    _warn_of_unlabelled(list(partners.values()), classes)
    return Listing(Origin(root, rules, classes, partners), {PAIRED: keys}, walk.dead_links)


def _label(
    root: Path, bases: set[str], files: dict[str, list[str]], folders: dict[str, bool], rules: Rules
) -> Classes:
    listed_bases, by_key = _read_labels(root, bases, rules)
    archives = [name for kind, names in files.items() if KINDS[kind].is_archive for name in names]
    by_folder = find_classes(
        root, bases - listed_bases, files[LOOSE], archives, folders, rules.label_map
    )
    classes = replace(by_folder, by_key=by_key)
    _warn_of_unlabelled(files[LOOSE], classes)
    return classes


def _read_labels(root: Path, folders: set[str], rules: Rules) -> tuple[set[str], dict[str, int]]:
    """The folders that have a `dataset.json` for labels, and the labels by key."""
    listed = set()
    by_key: dict[str, int] = {}
    for folder in sorted(folders):
        path = root / folder / DATASET_JSON
        if not path.is_file():
            continue
        if (labels := listed_labels(path.read_bytes(), str(path), rules.label_map)) is not None:
            listed.add(folder)
            by_key |= {folder + name: label for name, label in labels.items()}
    return listed, by_key


def _warn_of_unlabelled(keys: Sequence[str], classes: Classes) -> None:
    if not (classes.by_folder or classes.by_key):
        return
    if unlabelled := [key for key in keys if classes.label(key) == NO_LABEL]:
        where = f"no {DATASET_JSON}" if classes.by_key else "no class folder"
        logger.warning("These files are in %s: %s.", where, abridge(unlabelled))


def _torchvision_order(key: str) -> tuple[str, str]:
    folder, _, name = key.rpartition("/")
    return folder.replace("/", "\0", 1), name
