"""Decides where the captions of loose files come from."""

import errno
import logging
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from latent_assets.sources.caption_rules import CaptionRules, Doubts
from latent_assets.sources.captions import captions_in_table, warn_of_strays
from latent_assets.sources.contract import read_failure
from latent_assets.sources.keys import names_in, parts_of, place_of
from latent_assets.sources.locations import Location
from latent_assets.sources.names import is_clutter_file
from latent_assets.sources.remote_paths import SourcePath
from latent_assets.sources.side_files import open_side_file

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Captions:
    """By key: the files beside it that may hold its caption, and what tables give it."""

    sidecars: Mapping[str, list[str]] = field(default_factory=dict)
    listed: Mapping[str, list[str]] = field(default_factory=dict)
    tables: Sequence[str] = ()


def caption_files_around(
    root: SourcePath, locations: Iterable[Location], split: str | None, rules: CaptionRules
) -> Iterator[str]:
    """Those that a walk misses: on the way to what a pattern names, and above a split."""
    above, folders = len(PurePath(split or "").parts), set[SourcePath]()
    for location in locations:
        for parent in {path.parent for path in location.paths}:
            on_the_way = (parent, *parent.parents)
            folders.update(
                f for f in on_the_way if len(f.parts) >= len(location.root.parts) - above
            )
    for folder in folders:
        below = parts_of(folder)[len(root.parts) :]
        steps = below or [".."] * (len(root.parts) - len(folder.parts))
        for name, is_folder, _ in names_in(folder) if _is_listable(folder) else ():
            if not is_folder and rules.is_loose_caption_file(name) and not is_clutter_file(name):
                yield "/".join([*steps, name])


def _is_listable(folder: SourcePath) -> bool:
    """The user may be allowed only what the source names. Any other fault must not pass unseen."""
    try:
        return os.access(folder, os.R_OK) if isinstance(folder, Path) else folder.is_dir()
    except OSError as error:
        if error.errno != errno.EACCES:
            raise
        return False


def find_captions(
    root: SourcePath, samples: Collection[str], files: Iterable[str], rules: CaptionRules
) -> Captions:
    """`files` may hold captions. They are paths from the root, and may lead above it."""
    by_stem: dict[str, list[str]] = {}
    listed: dict[str, list[str]] = {}
    tables = []
    doubts, top = Doubts(rules), "/".join(["", *parts_of(root)[1:], ""])
    for file in sorted(files):
        folder, name = posixpath.split(file)
        if not rules.is_table(name):
            (ending,) = rules.endings(in_archive=False)
            by_stem.setdefault(file[: -len(ending)], []).append(file)
            continue
        tables.append(file)
        with doubts.judged():
            for path, caption in _read_table(root, file, rules.field, doubts).items():
                key = posixpath.normpath(posixpath.join(top, folder, path)).removeprefix(top)
                listed.setdefault(key, []).append(caption)
    if listed and not samples:
        logger.warning("A table of captions beside an archive is not read. Put it in the archive.")
        return Captions()

    # `a.jpg` takes `a.txt`, or `a.jpg.txt`.
    found = (
        (key, by_stem.get(key.rpartition(".")[0], []) + by_stem.get(key, [])) for key in samples
    )
    captions = Captions(
        {key: sidecars for key, sidecars in found if sidecars} if by_stem else {},
        {key: listed[key] for key in samples if key in listed} if listed else {},
        tables,
    )
    strays = [key for key in listed if key not in captions.listed]
    # A table above a split also names the other splits' files, which have kept their whole paths.
    warn_of_strays([key for key in strays if not (key.startswith("/") and captions.listed)])
    return captions


def _read_table(root: SourcePath, file: str, field: str | None, doubts: Doubts) -> dict[str, str]:
    while file.startswith("../"):
        root, file = root.parent, file.removeprefix("../")
    path = place_of(root, file)
    try:
        with open_side_file(path) as table:
            return captions_in_table(table, str(path), field, doubts)
    except OSError as error:
        raise read_failure(path, error) from error
