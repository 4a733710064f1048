"""Expands one location of a source (a folder, a file, a glob or a brace pattern) into paths."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from latent_assets.errors import SourceError
from latent_assets.sources.braces import expand_braces
from latent_assets.sources.keys import names_in, parts_of, place_of
from latent_assets.sources.names import check_depth, is_clutter_folder
from latent_assets.sources.remote_paths import SourcePath

_PATTERN_START = re.compile(r"[*?\[{]")


class Location(NamedTuple):
    """One thing that the user named. Each name in a brace pattern is one."""

    name: SourcePath
    root: SourcePath
    """The folder itself, a file's folder, or a pattern's fixed prefix."""
    paths: list[SourcePath]


def expand(location: SourcePath, split: str | None) -> list[Location]:
    """With a split, `location` stands for its subfolder of that name."""
    path = place_of(location, split or "")
    if isinstance(path, Path):
        path = Path(os.path.normpath(path))
    if split and not path.is_dir():
        raise SourceError(
            f"split is {split!r}, but there is no folder {path}. "
            "If the source has no splits, leave it out."
        )
    if path.exists():
        return [Location(path, path if path.is_dir() else path.parent, [path])]
    # A folder that exists is meant as it is written, even with brackets in its name.
    root = next(parent for parent in path.parents if parent.is_dir())
    pattern = "/".join(parts_of(path)[len(root.parts) :])
    if not _PATTERN_START.search(pattern):
        raise SourceError(f"the source {path} does not exist.{absence_hint(path)}")
    found = []
    for expanded in expand_braces(pattern, path):
        # The first name of `{,extra}/*` starts with a slash, but it lies below the root too.
        name = Path(expanded.lstrip("/"))
        named = place_of(root, str(name))
        if not (paths := list(_matches(root, name.parts))):
            raise SourceError(f"the source names {named}, but nothing matches that.")
        found.append(Location(named, root, paths))
    return found


def absence_hint(place: SourcePath) -> str:
    return " Is its disk mounted?" if isinstance(place, Path) else ""


def _matches(
    path: SourcePath, parts: Sequence[str], ancestors: tuple[SourcePath, ...] = ()
) -> Iterator[SourcePath]:
    # glob's own `**` would follow a link loop, and find each file dozens of times.
    if not parts:
        yield path
    elif parts[0] != "**":
        for child in _children(path, parts[0]):
            yield from _matches(child, parts[1:], ancestors)
    elif path.is_dir() and (real := path.resolve()) not in ancestors:
        check_depth(path, len(ancestors))
        yield from _matches(path, parts[1:], ancestors)
        for child in _children(path, "*/"):
            yield from _matches(child, parts, (*ancestors, real))


def _children(folder: SourcePath, pattern: str) -> list[SourcePath]:
    """Match as `glob` does, but on the names as keys spell them, so that `?` is one character."""
    if not _PATTERN_START.search(pattern):
        child = place_of(folder, pattern)
        is_there = (
            os.path.lexists(child)
            if isinstance(child, Path)
            else folder.is_dir() and child.exists()
        )
        return [child] if is_there else []
    is_listable = os.access(folder, os.R_OK) if isinstance(folder, Path) else True
    if not (is_listable and folder.is_dir()):
        return []
    return [
        place_of(folder, name)
        for name, is_folder, _ in names_in(folder)
        if fnmatch.fnmatchcase(name, pattern.rstrip("/"))
        and (is_folder or not pattern.endswith("/"))
        and not is_clutter_folder(name)
    ]
