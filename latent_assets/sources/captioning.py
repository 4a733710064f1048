"""Decides where the captions of loose files come from."""

import logging
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from latent_assets.errors import SourceError, abridge
from latent_assets.recipe import ColumnSettings, MemberSettings
from latent_assets.sources.captions import TABLES, agreed, captions_in_table
from latent_assets.sources.remote_paths import Place

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Captions:
    """By key: the files beside it that may hold its caption, and what a table gives it."""

    sidecars: Mapping[str, list[str]] = field(default_factory=dict)
    listed: Mapping[str, str] = field(default_factory=dict)


def is_caption_file(name: str, members: MemberSettings) -> bool:
    """Naming a kind of file leaves the tables out too."""
    lowered = name.lower()
    return lowered.endswith(f".{members.caption or 'txt'}") or (
        lowered in TABLES and not members.caption
    )


def find_captions(
    root: Place,
    samples: Collection[str],
    files: Iterable[str],
    members: MemberSettings,
    columns: ColumnSettings,
) -> Captions:
    """`files` passed `is_caption_file`. They are paths from the root, and may lead above it."""
    by_stem: dict[str, list[str]] = {}
    listed: dict[str, str] = {}
    for file in sorted(files):
        folder, name = posixpath.split(file)
        if name.lower() not in TABLES:
            by_stem.setdefault(file[: -len(f".{members.caption or 'txt'}")], []).append(file)
            continue
        place = _located(root, file)
        try:
            table = captions_in_table(place.read_bytes(), str(place), columns.caption)
        except OSError as error:
            raise SourceError(f"cannot read {place}: {error.strerror}.") from error
        top = "/".join(["", *root.parts[1:], ""])
        for path, caption in table.items():
            key = posixpath.normpath(posixpath.join(top, folder, path)).removeprefix(top)
            listed[key] = agreed(key, [listed.get(key), caption]) or caption

    # `a.jpg` takes `a.txt`, or `a.jpg.txt`.
    found = (
        (key, by_stem.get(key.rpartition(".")[0], []) + by_stem.get(key, [])) for key in samples
    )
    captions = Captions(
        {key: sidecars for key, sidecars in found if sidecars} if by_stem else {},
        {key: listed[key] for key in samples if key in listed} if listed else {},
    )
    if listed and not captions.listed:
        logger.warning("The metadata names none of the samples, only %s.", abridge(listed, 3))
    return captions


def _located(root: Place, file: str) -> Place:
    while file.startswith("../"):
        root, file = root.parent, file.removeprefix("../")
    return root / file
