"""This module finds the classes that keys and tables name, and turns the names into labels.

A listing uses the module for loose files, and a shard uses it for its own samples. A class's label
is the rank of its name. A shard may meet names that the listing could not see, and ranks those
last. Publishing then ranks the names of all shards together.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from latent_assets.errors import SourceError
from latent_assets.recipe.user_files import parse_json
from latent_assets.sources import repeats
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.file_types import SYNSET
from latent_assets.sources.labels.label_map import LABEL
from latent_assets.sources.members import without_archive_suffix
from latent_assets.sources.tables.columns import class_in_cell, refuse_doubtful_classes
from latent_assets.sources.tables.fields import choose_field, mentions_any, with_inner_fields


class Labels(NamedTuple):
    by_key: dict[str, int]
    ranked: dict[str, int]
    """Each class that was numbered by its rank has its label here."""


def rank_classes(known: Sequence[str], found: Iterable[str]) -> list[str]:
    """Return the names by label: first those that are known, and then the others in order."""
    return [*known, *sorted(set(found).difference(known))]


def assign_labels(
    context: SourceContext, keys: Collection[str], cells: Mapping[str, str]
) -> Labels:
    """Label samples from the place that the recipe names, or else by `cells` or by their synsets.

    `cells` has the classes that the samples' own files give, such as their `metadata.csv`.
    """
    options, settings = context.rules, context.rules.labels
    if settings is None:
        return Labels({}, {})
    values: Iterable[str] | None = None
    if context.label_table:
        classes = context.label_table.by_key(keys)
        if not context.classes.ranked:
            values = classes.values()
    elif settings.level:
        classes = classes_by_folder(context, keys, settings.level)
    elif settings.pattern:
        search = re.compile(settings.pattern).search
        classes = {key: found[1] for key in keys if (found := search(key)) and found[1]}
    elif cells or settings.column:
        classes = dict(cells)
        values = cells.values()
        if settings.column and not options.takes_classes_literally:
            refuse_doubtful_classes(cells, f"the column {settings.column}")
    else:
        classes = repeats.classes_of(context, keys) or synsets_in(keys)
    return number_classes(classes, options, context.classes.names, are_numbers(options, values))


def named_origin(options: SourceOptions) -> str | None:
    """Say where the recipe takes the labels from, if it names a place."""
    settings = options.labels
    if settings is None or settings.table:
        return settings.table if settings else None
    if settings.level:
        return (
            "the folders' paths"
            if settings.level == "all"
            else f"the folders at level {settings.level}"
        )
    if settings.pattern:
        return f"the pattern {settings.pattern} in the keys"
    return f"the column {options.label_column}" if options.label_column else None


def are_numbers(options: SourceOptions, values: Iterable[str] | None) -> bool:
    """Tell whether classes are their own labels. Unless the recipe says, only a column's are."""
    if options.labels and options.labels.numbers is not None:
        return options.labels.numbers
    return values is not None and all(map(LABEL.fullmatch, values))


def number_classes(
    classes: Mapping[str, str], options: SourceOptions, known: Sequence[str], as_numbers: bool
) -> Labels:
    """Turn each holder's class into a label. An error names the holder, which is usually a key."""
    holders = {name: holder for holder, name in reversed(list(classes.items()))}
    ranked: dict[str, int] = {}
    if options.label_map:
        labels = {name: options.label_map.look_up(name, holders[name]) for name in sorted(holders)}
    elif as_numbers:
        labels = {name: _as_number(name, holder) for name, holder in holders.items()}
    else:
        names = enumerate(rank_classes(known, holders))
        labels = ranked = {name: label for label, name in names if name in holders}
    return Labels({holder: labels[name] for holder, name in classes.items()}, ranked)


def synsets_in(keys: Collection[str]) -> dict[str, str]:
    """Return the last synset in each key, or nothing unless every key has one."""
    synsets = {}
    for key in keys:
        found = SYNSET.findall(key)
        # A file whose whole name looks like a synset is only numbered.
        if found and key.rpartition("/")[2].startswith(f"{found[-1]}."):
            found.pop()
        if not found:
            return {}
        synsets[key] = found[-1]
    return synsets


def class_in_json(data: bytes, name: str, field: str) -> str | None:
    """Return the class in a field of a sample's JSON file."""
    if not mentions_any(data, [field]):
        return None
    try:
        record = parse_json(data)
    except ValueError as error:
        raise SourceError(f"{name} is not JSON ({error}). Mend it.") from None
    fields = with_inner_fields(record) if isinstance(record, dict) else {}
    found = choose_field(fields, field, (), name)
    return class_in_cell(fields[found], name) if found else None


def classes_by_folder(
    context: SourceContext, keys: Iterable[str], level: int | str
) -> dict[str, str]:
    by_folder: dict[str, str] = {}
    classes = {}
    for key in keys:
        if (folder := key.rpartition("/")[0]) not in by_folder:
            names = list(map(without_archive_suffix, context.folders_of(key)))
            if context.rules.repeats:
                names = list(map(repeats.without_repeats, names))
            by_folder[folder] = "/".join(
                names[level - 1 : level] if isinstance(level, int) else names
            )
        if by_folder[folder]:
            classes[key] = by_folder[folder]
    return classes


def _as_number(name: str, holder: str) -> int:
    if not LABEL.fullmatch(name):
        raise SourceError(
            f"{holder} has the class {name[:40]!r}, but `labels.numbers` demands a whole number."
        )
    return int(name)
