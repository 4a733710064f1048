"""This module describes a source when it is listed, from its names and a few of its files.

It looks into the start of some archives, and at the tables that lie in the source or just above it.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

from latent_assets.errors import abridge, counted
from latent_assets.recipe.file_names import system_name_of
from latent_assets.sources import members, paths
from latent_assets.sources.context import SourceContext
from latent_assets.sources.description import Description, Doubt
from latent_assets.sources.file_types import is_clutter_file
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.layout import rules
from latent_assets.sources.layout.inventory import (
    FILES_OPENED,
    START_BYTES,
    Inventory,
    Records,
    first_rows,
    has_a_tables_name,
    looking,
    may_hold_tables,
)
from latent_assets.sources.layout.numbered_folders import describe_repeats
from latent_assets.sources.partners.files import partner_title
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.repeats import folder_captions
from latent_assets.sources.tables import imagenet
from latent_assets.sources.tables.formats import TABLE_SUFFIXES, open_table

_ARCHIVES_OPENED = 3
_LEVELS_SEARCHED = 2
# Kaggle's ImageNet keeps this table four folders above its images.
_FAR_TABLE, _FAR_LEVELS = "LOC_val_solution.csv", 4
_ENTRIES_SEARCHED = 500


def archives_to_open(root: SourcePath, archives: Sequence[str]) -> list[str]:
    """Choose the first archive, the last and one between. From remote storage, take only one."""
    if not isinstance(root, Path):
        return list(archives[:1])
    if len(archives) <= _ARCHIVES_OPENED:
        return list(archives)
    return [archives[0], archives[len(archives) // 2], archives[-1]]


def read_start(root: SourcePath, file: str) -> bytes:
    """Return the first bytes of a loose file, or none if it cannot be read."""
    with looking(), paths.open_to_peek(paths.join_relative(root, file)) as opened:
        return opened.read(START_BYTES)
    return b""


def describe(
    source: Inventory, counts: Mapping[str, int], excluded: int, switched_off: Sequence[str]
) -> Description:
    """Hold a source and its opened archives against the rules.

    `counts` has the number of files of each kind, by a noun such as "tar archive". `excluded`
    is the number of files and folders that `exclude` has left out, and `switched_off` has the
    folders that have no repeats.
    """
    source.outer_tables = cache(partial(_tables_around, source))
    for archive in source.opened:
        archive.outer_tables = source.tables_for_archives
    inventories, options = [source, *source.opened], source.context.rules
    doubts = rules.find_doubts(inventories)
    facts = {
        "Samples": " and ".join(counted(count, kind) for kind, count in counts.items() if count),
        "Split": options.key_filter.split and f"what is named for {options.key_filter.split}",
        "Labels": describe_labels(source, source.context.classes),
        "Captions": _captions(inventories),
        "Repeats": describe_repeats(inventories, switched_off),
        "Partners": _partners(source),
        "Companion files": _companions(doubts.get("companions")),
        "Excluded": options.key_filter.exclude
        and f"{abridge(options.key_filter.exclude)} ({excluded:,} loose files and folders)",
        "Left over": _left_over(source),
    }
    lines = [(topic, text) for topic, text in facts.items() if text]
    expected = {each.archive: _expected_of(each) for each in source.opened if each.archive}
    return Description(lines, rules.as_warnings(doubts, options), expected)


def describe_origins(origins: Sequence[str | None]) -> str:
    found = list(dict.fromkeys(filter(None, origins)))
    return f"from {abridge(found, 3)}" if found else "none found"


def describe_labels(source: Inventory, classes: Classes) -> str:
    if source.context.rules.labels is None:
        return "none, as the recipe says"
    text = describe_origins([each.label_origin for each in [source, *source.opened]])
    if names := classes.names or list(classes.by_folder):
        text += f", in {counted(len(names), 'class', 'classes')} ({abridge(names)})"
    return text


def _captions(inventories: Sequence[Inventory]) -> str:
    context, origins = inventories[0].context, [each.caption_origin for each in inventories]
    if not any(folder_captions(context, each.some_keys, {}) for each in inventories):
        return describe_origins(origins)
    if not any(origins):
        return "from the folders' names"
    return f"{describe_origins(origins)}, or else from the folders' names"


def _partners(source: Inventory) -> str:
    context, texts = source.context, []
    for name, settings in context.rules.partners.items():
        files = context.partner_files.get(name)
        text = f"{partner_title(name)} from "
        text += files.origin if files else f"the column {settings.column}"
        if files and (lacking := list(filter(source.is_sample, files.problems))):
            text += f", but none for {abridge(lacking, 3)}"
        texts.append(text)
    return "; ".join(texts)


def _companions(doubt: Doubt | None) -> str | None:
    return (
        f"{abridge(doubt.settings.get('exclude', ['some']))}, stored as samples" if doubt else None
    )


def _left_over(source: Inventory) -> str:
    found = [str(source.others)] if source.others.counts else []
    for archive in [each for each in source.opened if each.others.counts][:1]:
        place = "in" if archive.is_whole else "at the start of"
        found.append(f"{archive.others} {place} {archive.archive}")
    return "; ".join(found)


def _expected_of(archive: Inventory) -> list[str]:
    content, named = archive.context.rules.content, archive.context.rules.members.sample
    is_new = not (named or archive.own_rows) and any(
        not key.lower().endswith(content.suffixes) for key in archive.some_keys
    )
    found = {"labels": archive.label_origin, "captions": archive.caption_origin, "samples": is_new}
    return [what for what, is_there in found.items() if is_there]


def _tables_around(source: Inventory) -> list[Records]:
    """Return the tables that the inventory cannot read itself: packed, Parquet, or further up."""
    root, found = source.context.root, list[Records]()
    inside = [*source.others.examples, *source.archives[: FILES_OPENED**2]]
    packed = [file for file in inside if may_hold_tables(file.rpartition("/")[2])]
    parquet = [file for file in source.others.examples if file.lower().endswith(".parquet")]
    places = [paths.join_relative(root, file) for file in [*packed, *parquet[:2]]]
    for path in islice([*places, *_tables_above(root)], 2 * FILES_OPENED):
        with looking():
            found += _records_in(path, source.context)
    return found


def _tables_above(root: SourcePath) -> list[Path]:
    """Return the likely tables above a source on disk, those named for its split first."""
    if not isinstance(root, Path):
        return []
    found: list[Path] = []
    for folder in [root, *root.parents[:_LEVELS_SEARCHED]]:
        for path in _entries(folder):
            if may_hold_tables(path.name):
                found.append(path)
            elif (
                folder != root
                and path not in (root, *root.parents)
                and has_a_tables_name(path.name)
            ):
                is_of_notes = path.name.lower().startswith(("annotation", "meta"))
                found += filter(_is_table, [path, *(_entries(path) if is_of_notes else ())])
    found += filter(_is_table, (folder / _FAR_TABLE for folder in root.parents[:_FAR_LEVELS]))
    return sorted(
        found, key=lambda path: ("caption" not in path.parts[-1], root.name not in path.parts[-1])
    )


def _entries(folder: Path) -> list[Path]:
    with looking():
        names = [name for name, *_ in islice(paths.folder_entries(folder), _ENTRIES_SEARCHED)]
        return [
            folder / system_name_of(name) for name in sorted(names) if not is_clutter_file(name)
        ]
    return []


def _is_table(path: Path) -> bool:
    return path.name.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(path)


def _records_in(path: SourcePath, context: SourceContext) -> Iterator[Records]:
    name = path.parts[-1]
    if imagenet.is_development_kit(name):
        with open_table(path) as kit:
            yield Records("table", str(path), [row.cells for row in kit.rows(lambda _: None)], kit)
        return
    with paths.open_to_peek(path) as file:
        if not (read_members := members.reader_of(name)):
            start = file if name.lower().endswith(".parquet") else file.read(START_BYTES)
            for records in first_rows(start, str(path), str(path), context):
                yield records._replace(kind="table")
            return
        listed = islice(members.named_members(read_members(file)), _ENTRIES_SEARCHED)
        for member in islice(
            (m for m in listed if m.name.endswith(TABLE_SUFFIXES)), 2 * FILES_OPENED
        ):
            start, inner = next(member.chunks(), b"")[:START_BYTES], f"{path}/{member.name}"
            yield from (
                each._replace(kind="table") for each in first_rows(start, inner, inner, context)
            )
