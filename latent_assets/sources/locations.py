"""Expands one location of a source (a folder, a file, a glob or a brace pattern) into paths."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from latent_assets.errors import SourceError
from latent_assets.sources.names import is_clutter_folder

_PATTERN_START = re.compile(r"[*?\[{]")


class Location(NamedTuple):
    """One thing that the user named. Each name in a brace pattern is one."""

    name: Path
    root: Path
    """The folder itself, a file's folder, or a pattern's fixed prefix."""
    paths: list[Path]


def expand(location: str, split: str | None) -> list[Location]:
    """`location` is absolute. With a split, it stands for its subfolder of that name."""
    path = Path(os.path.normpath(os.path.join(location, split or "")))
    if split and not path.is_dir():
        raise SourceError(
            f"split is {split!r}, but there is no folder {path}. "
            "If the source has no splits, leave it out."
        )
    if path.exists():
        return [Location(path, path if path.is_dir() else path.parent, [path])]
    # A folder that exists is meant as it is written, even with brackets in its name.
    root = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(root))
    if not _PATTERN_START.search(pattern):
        raise SourceError(f"the source {path} does not exist. Is its disk mounted?")
    try:
        names = [Path(name) for name in braceexpand(pattern, escape=False)]
    except ValueError:
        raise SourceError(f"the source {path} has a brace without its partner.") from None
    found = [Location(root / name, root, list(_matches(root, name.parts))) for name in names]
    for name, _, paths in found:
        if not paths:
            raise SourceError(f"the source names {name}, but nothing matches that.")
    return found


def _matches(path: Path, parts: Sequence[str], ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    # glob's own `**` would follow a link loop, and find each file dozens of times.
    if not parts:
        yield path
    elif parts[0] != "**":
        for child in _children(path, parts[0]):
            yield from _matches(child, parts[1:], ancestors)
    elif path.is_dir() and (real := path.resolve()) not in ancestors:
        yield from _matches(path, parts[1:], ancestors)
        for child in _children(path, "*/"):
            yield from _matches(child, parts, (*ancestors, real))


def _children(folder: Path, pattern: str) -> list[Path]:
    names = (name.rstrip("/") for name in glob.glob(pattern, root_dir=folder))
    return [folder / name for name in names if name == pattern or not is_clutter_folder(name)]
