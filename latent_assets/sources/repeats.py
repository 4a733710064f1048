"""This module reads kohya's folders for a recipe with `repeats`.

An epoch has each sample of `10_dog` ten times. `dog` is their class, and is the caption of those
that have none. kohya reads only the files directly in its source's subfolders. Here a sample
belongs to the first such folder in its key, and a rule warns of the samples that kohya would skip.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from latent_assets.errors import SourceError
from latent_assets.sources.context import SourceContext
from latent_assets.sources.members import ARCHIVE_SUFFIXES
from latent_assets.sources.paths import join_key, key_parts

MAX_REPEATS = 10_000
YEARS = range(1900, 2100)

# A bare number with leading zeros is one of a downloader's shards.
_NUMBERED = re.compile(r"([0-9]+)_(.*)|([1-9][0-9]*)", re.S)
_ENDINGS_OF_SHARDS = (*ARCHIVE_SUFFIXES, ".parquet", ".arrow")


class RepeatFolder(NamedTuple):
    """The folder `10_dog` has 10 repeats and the words "dog". Its prefix starts its files' keys."""

    prefix: str
    name: str
    repeats: int
    words: str


def repeat_folder(context: SourceContext, key: str) -> RepeatFolder | None:
    """Return the numbered folder of a sample's key, or of a folder's prefix, if it has one."""
    prefix = base = context.base_of(key)
    if base in context.numbered_bases:
        return _parse(base, _name_of_base(context, base))
    for name in context.folders_of(key):
        is_on_top, prefix = prefix == base, f"{prefix}{name}/"
        if (found := _parse(prefix, name)) and (is_on_top or found.words):
            return found
    return None


def numbered_bases(context: SourceContext, prefixes: Iterable[str]) -> set[str]:
    """Return the source's parts that are themselves numbered folders, and that hold no others."""
    with_subfolders = {context.base_of(each) for each in prefixes if repeat_folder(context, each)}
    named = (_parse(base, _name_of_base(context, base)) for base in context.bases)
    # The user has not chosen these names for kohya, so they may start with a date.
    fitting = (each for each in named if each and each.words and 0 < each.repeats < YEARS.start)
    return {each.prefix for each in fitting} - with_subfolders


def is_switched_off(context: SourceContext, key: str) -> bool:
    """Tell whether a file lies in a folder such as `0_dog`, which is left out as in kohya."""
    folder = repeat_folder(context, key) if context.rules.repeats else None
    return folder is not None and folder.repeats == 0


def repeats_of(context: SourceContext, keys: Iterable[str]) -> dict[str, int]:
    """Return the repeats of the samples that have more than one."""
    repeats = {}
    for key, folder in _folders_by_key(context, keys).items():
        if folder.repeats > MAX_REPEATS:
            raise SourceError(
                f"the folder {folder.name} stands for {folder.repeats:,} repeats, but the limit is "
                f"{MAX_REPEATS:,}. Rename it, or set `repeats: false`."
            )
        if folder.repeats > 1:
            repeats[key] = folder.repeats
    return repeats


def classes_of(context: SourceContext, keys: Collection[str]) -> dict[str, str]:
    """Return the samples' classes, or nothing unless some of the samples have a numbered folder."""
    if not (folders := _folders_by_key(context, keys)):
        return {}
    classes = {}
    for key in keys:
        if key in folders:
            classes[key] = folders[key].words or folders[key].name
        elif names := [name for name in context.folders_of(key) if not _is_shard(name)]:
            classes[key] = names[0]
    return classes


def without_repeats(name: str) -> str:
    """Return a folder's name as a class."""
    folder = _parse("", name)
    return folder.words if folder and folder.words else name


def folder_captions(
    context: SourceContext, keys: Iterable[str], captions: Mapping[str, str | None]
) -> dict[str, str]:
    """Return the words of their folders for the samples that have none of the `captions`."""
    if not context.rules.captions.are_read:
        return {}
    folders = _folders_by_key(context, (key for key in keys if not captions.get(key)))
    return {key: folder.words for key, folder in folders.items() if folder.words}


def _folders_by_key(context: SourceContext, keys: Iterable[str]) -> dict[str, RepeatFolder]:
    if not context.rules.repeats:
        return {}
    return {key: folder for key in keys if (folder := repeat_folder(context, key))}


def _parse(prefix: str, name: str) -> RepeatFolder | None:
    found = _NUMBERED.fullmatch(name)
    if not found or _is_shard(name):
        return None
    return RepeatFolder(prefix, name, int(found[1] or found[3]), (found[2] or "").strip())


def _is_shard(name: str) -> bool:
    return name.lower().endswith(_ENDINGS_OF_SHARDS)


def _name_of_base(context: SourceContext, base: str) -> str:
    return key_parts(join_key(context.root, base))[-1]
