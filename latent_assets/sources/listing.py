"""Finds the source's files, without opening any."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from latent_assets.errors import SourceError, abridge
from latent_assets.sources.classes import find_classes
from latent_assets.sources.kinds import KINDS, LOOSE, kind_of
from latent_assets.sources.locations import expand
from latent_assets.sources.names import is_clutter, is_clutter_file, is_clutter_folder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    root: Path
    files: dict[str, list[str]]
    """Paths below the root, by kind, in torchvision's order."""
    classes: list[str]


def list_source(locations: Sequence[str], split: str | None, store: Path) -> Listing:
    """Every image and archive in the source. `store` is left out, should it lie inside."""
    root, paths = expand(locations, split)
    if root.resolve() == store.resolve():
        raise SourceError(f"the source and the store are both {store}. Choose another store.")
    walk = _Walk(root, store)
    for path in paths:
        walk.add(path)
    if not any(walk.files.values()):
        others = f" It holds only {walk.describe_skipped()}." if walk.skipped else ""
        raise SourceError(
            f"the source {abridge(locations)} holds no images and no tar archives.{others}"
        )
    if walk.skipped:
        logger.info("Skipped, being neither images nor tar archives: %s.", walk.describe_skipped())
    files = {kind: sorted(found, key=_torchvision_order) for kind, found in walk.files.items()}
    return Listing(root, files, find_classes(root, files, walk.top_folders - walk.store_holders))


def _torchvision_order(key: str) -> tuple[str, str]:
    folder, _, name = key.rpartition("/")
    return folder.replace("/", "\0", 1), name


class _Walk:
    """Follows links, ends loops, and passes over clutter and Zarr stores."""

    def __init__(self, root: Path, store: Path) -> None:
        self._root = root
        self._store = store.resolve()
        self.files: dict[str, set[str]] = {kind: set() for kind in KINDS}
        self.skipped: Counter[str] = Counter()
        self.top_folders: set[str] = set()
        self.store_holders: set[str] = set()
        """Top folders that are, hold or will hold a store."""

    def add(self, path: Path) -> None:
        key = "" if path == self._root else path.relative_to(self._root).as_posix()
        if path.is_dir():
            if not is_clutter(f"{key}/"):
                self._add_folder(str(path), key, ancestors=())
        elif not is_clutter(key):
            self._add_file(key, is_dead_link=not path.exists())

    def describe_skipped(self) -> str:
        return abridge(f"{count:,} {suffix}" for suffix, count in self.skipped.most_common())

    def _add_file(self, key: str, is_dead_link: bool) -> None:
        suffix = os.path.splitext(key)[1].lower()
        # A dead link with no suffix may have been a whole folder, so it must show as a reject.
        if kind := kind_of(key) or (LOOSE if is_dead_link and not suffix else None):
            self.files[kind].add(key)
        else:
            self.skipped[suffix or "without an extension"] += 1

    def _add_folder(self, path: str, key: str, ancestors: tuple[Path, ...]) -> None:
        real = Path(path).resolve()
        if real in ancestors:
            return
        top = key.partition("/")[0]
        is_store = real == self._store or (real / "zarr.json").exists()
        if is_store or real in self._store.parents:
            self.store_holders.add(top)
        if is_store:
            return
        if top:
            self.top_folders.add(top)
        try:
            entries = os.scandir(path)
        except OSError as error:
            raise SourceError(f"cannot list {path}: {error.strerror}.") from error
        with entries:
            for entry in entries:
                child = f"{key}/{entry.name}" if key else entry.name
                is_dead_link = entry.is_symlink() and not os.path.exists(entry.path)
                if is_dead_link or not entry.is_dir():
                    if not is_clutter_file(entry.name):
                        self._add_file(child, is_dead_link)
                elif not is_clutter_folder(entry.name):
                    self._add_folder(entry.path, child, (*ancestors, real))
