"""Expands the recipe's source (folders, archives, globs and brace patterns) into paths."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from latent_assets.errors import SourceError

_PATTERN_START = re.compile(r"[*?\[{]")


class Locations(NamedTuple):
    root: Path
    """Where keys start."""
    paths: list[Path]
    """Existing files and folders, at or below the root."""


def expand(locations: Sequence[str], split: str | None) -> Locations:
    """`locations` are absolute. With a split, each stands for its subfolder of that name."""
    if split:
        locations = [_split_folder(location, split) for location in locations]
    found = [_expand_one(location) for location in locations]
    root = Path(os.path.commonpath([part.root for part in found]))
    return Locations(root, [path for part in found for path in part.paths])


def _split_folder(location: str, split: str) -> str:
    folder = os.path.normpath(os.path.join(location, split))
    if not os.path.isdir(folder):
        raise SourceError(f"split is {split!r}, but there is no folder {folder}.")
    return folder


def _expand_one(location: str) -> Locations:
    path = Path(location)
    if path.exists():
        return Locations(path if path.is_dir() else path.parent, [path])
    # A folder that exists is meant as it is written, even with brackets in its name.
    root = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(root))
    if not _PATTERN_START.search(pattern):
        raise SourceError(f"the source {location} does not exist. Is its disk mounted?")
    try:
        alternatives = list(braceexpand(pattern, escape=False))
    except ValueError:
        raise SourceError(f"the source {location} has a brace without its partner.") from None
    paths = []
    for alternative in alternatives:
        if not (matches := glob.glob(alternative, root_dir=root, recursive=True)):
            raise SourceError(f"the source names {root / alternative}, but nothing matches that.")
        paths += [root / match for match in matches]
    return Locations(root, paths)
