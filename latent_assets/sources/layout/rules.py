"""This module has the table of the rules about a layout, and words their warnings.

To add a rule, write a function that takes an `Inventory` and returns a `Doubt` or None, and add it
to `RULES`. Loose files, archives and Parquet files are all held against the same table.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import yaml

from latent_assets.errors import RecipeError, suggest
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.description import Doubt, with_acceptance
from latent_assets.sources.layout import (
    classes,
    companions,
    leftovers,
    mixed_splits,
    numbered_folders,
    unpacked,
    unread_captions,
    unused_labels,
    video_files,
)
from latent_assets.sources.layout.inventory import Inventory, looking

Finder = Callable[[Inventory], Doubt | None]


class Rule(NamedTuple):
    """A rule gives at most one warning for a source.

    Attributes:
        finders: The functions that look for the fault, of which the first to find it is heard.
            A reader, or the publishing step, may also note a doubt under the rule's name.
        unless: The earlier rules that, if they warn, explain what this one would find.
    """

    finders: tuple[Finder, ...] = ()
    unless: tuple[str, ...] = ()


# The recipe's `accept` and a store's sample tables have these names, so they must not change.
RULES = {
    "merged-splits": Rule((mixed_splits.splits_in_names, mixed_splits.splits_in_a_column)),
    "outside-splits": Rule((mixed_splits.samples_in_no_split,)),
    "split-labels": Rule(
        (mixed_splits.classes_of_other_splits, mixed_splits.names_ranked_in_one_split)
    ),
    "duplicates": Rule((unpacked.archives_beside_their_files,)),
    "companions": Rule(
        (
            video_files.thumbnails_of_videos,
            companions.companions_by_folder,
            companions.companions_by_name,
            companions.companions_in_a_table,
            companions.second_file_of_each,
        )
    ),
    "unread-partners": Rule(),
    "illustrations": Rule((leftovers.illustrations,), unless=("duplicates",)),
    "unused-labels": Rule((unused_labels.column_of_labels, unused_labels.label_files)),
    "class-level": Rule(
        (
            classes.classes_at_another_level,
            classes.folders_in_an_archive,
            classes.classes_in_file_names,
            classes.an_archive_for_each_class,
        ),
        unless=("merged-splits", "companions", "unused-labels"),
    ),
    "numbered-classes": Rule((classes.numbers_out_of_order,), unless=("unused-labels",)),
    "repeat-folders": Rule(
        (
            numbered_folders.years_as_repeats,
            numbered_folders.regularisation_images,
            numbered_folders.samples_that_kohya_skips,
        ),
        unless=("companions",),
    ),
    "several-captions": Rule((unread_captions.lists_of_captions,)),
    "unread-captions": Rule(
        (
            unread_captions.unread_caption_files,
            unread_captions.unread_caption_column,
            unread_captions.captions_outside_the_source,
        ),
        unless=("several-captions",),
    ),
    "unpaired-captions": Rule((unread_captions.unpaired_captions,), unless=("unread-captions",)),
    "boxes": Rule((unread_captions.boxes_as_captions,)),
    "caption-table": Rule(unless=("unread-captions",)),
    "empty-classes": Rule(unless=("outside-splits", "unused-labels", "unread-captions")),
    "unread-media": Rule(
        (
            leftovers.unread_media,
            video_files.videos_among_images,
            video_files.videos_in_other_formats,
        )
    ),
    "unread-archives": Rule((leftovers.unread_archives,)),
    "unread-parquet": Rule(unless=("unused-labels", "unread-captions")),
    "unread-datasets": Rule(),
    "missing-files": Rule(),
    "unlisted-files": Rule(),
    "member-names": Rule(),
    "mixed-labels": Rule(),
}
# A shard of loose files sees only a part of each folder, which is enough for these functions.
FINDERS_FOR_LOOSE_SHARDS = (video_files.thumbnails_of_videos, companions.companions_by_name)


def find_doubts(
    inventories: Iterable[Inventory], only: Iterable[Finder] | None = None
) -> dict[str, Doubt]:
    """Hold the inventories against the rules, and return the first doubt of each rule."""
    inventories, found = list(inventories), dict[str, Doubt]()
    for name, rule in RULES.items():
        if any(other in found for other in rule.unless):
            continue
        finders = [finder for finder in rule.finders if only is None or finder in only]
        for inventory in (each for each in inventories if name not in each.context.rules.accept):
            doubts = filter(None, (_apply(finder, inventory) for finder in finders))
            if doubt := inventory.noted.get(name) or next(doubts, None):
                found[name] = doubt
                break
    return found


def late_warnings(doubts: Mapping[str, str], context: SourceContext) -> list[str]:
    """Return the warnings that reading the shards adds to those of the source's description."""
    given = context.description.doubts.keys()
    return [
        with_acceptance(name, doubts[name])
        for name, rule in RULES.items()
        if name in doubts.keys() - given - {*context.rules.accept} and given.isdisjoint(rule.unless)
    ]


def as_warnings(doubts: Mapping[str, Doubt], options: SourceOptions) -> dict[str, str]:
    """Word each doubt, with recipe lines that keep what the recipe already has under their keys."""
    present: dict[str, Any] = {
        "exclude": list(options.key_filter.exclude),
        "members": options.members.model_dump(exclude_none=True),
        "columns": options.columns.model_dump(exclude_none=True),
        "captions": options.captions.settings.model_dump(exclude_none=True, include={"several"}),
    }
    warnings = {}
    for name, (finding, purpose, settings) in doubts.items():
        lines = [_recipe_line(key, value, present.get(key)) for key, value in settings.items()]
        advice = f" {purpose}, add {' and '.join(lines)} to the recipe." if lines else ""
        warnings[name] = finding + advice
    return warnings


def check_rule_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in RULES:
            raise RecipeError(f"accept has {name!r}, which is no warning. {suggest(name, RULES)}")


def _apply(finder: Finder, inventory: Inventory) -> Doubt | None:
    """Apply a finder. A file that it cannot make sense of must not stop a run that ignores it."""
    with looking():
        return finder(inventory)
    return None


def _recipe_line(key: str, value: Any, present: Any) -> str:
    if isinstance(value, list):
        value = [*present, *value]
    elif isinstance(value, dict) and present:
        value = present | value
    flow = yaml.safe_dump(
        {key: value}, default_flow_style=True, allow_unicode=True, sort_keys=False, width=2**20
    )
    return f"`{flow.strip()[1:-1]}`"
