"""This module describes kohya's numbered folders, and finds where a run reads them otherwise."""

from collections.abc import Sequence

from latent_assets.errors import abridge
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import words_of
from latent_assets.sources.layout.inventory import Inventory, folders_down_to, spread
from latent_assets.sources.repeats import YEARS, RepeatFolder, repeat_folder
from latent_assets.sources.selection import as_literal_pattern, escape_pattern

_FOLDERS_SAMPLED = 300
_REGULARISATION_WORDS = {"reg", "regularization", "regularisation"}


def describe_repeats(inventories: Sequence[Inventory], switched_off: Sequence[str]) -> str | None:
    """Say what the folders' numbers do, or point to `repeats` if the recipe does not use them."""
    context = inventories[0].context
    prefixes = [prefix for each in inventories for prefix in each.folders]
    if not context.rules.repeats:
        found = [repeat_folder(context, prefix) for prefix in spread(prefixes, _FOLDERS_SAMPLED)]
        named = [folder for folder in found if folder and folder.words and folder.name[0] != "0"]
        if not named or len(named) < len(found):
            return None
        return f"none; `repeats: true` would read folders such as {named[0].name} as kohya does"
    folders = filter(None, (repeat_folder(context, prefix) for prefix in prefixes))
    counts = dict.fromkeys(f"{folder.repeats:,} for {folder.name}" for folder in folders)
    text = abridge(counts) or "none, as no folder has a name such as 10_dog"
    return f"{text}; {abridge(switched_off, 3)} left out" if switched_off else text


def samples_that_kohya_skips(inventory: Inventory) -> Doubt | None:
    """Find samples beside the numbered folders, or in their subfolders."""
    folders = _numbered_folders(inventory)
    numbered = {folder.prefix for folder in folders.values()}
    skipped = [prefix for prefix in inventory.folders if prefix not in numbered]
    if not (folders and skipped):
        return None
    kept = {"", *(above for prefix in numbered for above in folders_down_to(prefix))}
    patterns = set()
    for prefix in skipped:
        if outermost := next((each for each in folders_down_to(prefix) if each not in kept), None):
            patterns.add(as_literal_pattern(outermost))
        else:
            endings = (name.rpartition(".")[2] for name in inventory.folders[prefix])
            patterns |= {f"{as_literal_pattern(prefix)}*.{escape_pattern(end)}" for end in endings}
    examples = ", ".join(prefix + inventory.folders[prefix][0] for prefix in skipped[:3])
    return Doubt(
        f"Samples such as {examples} do not lie directly in a numbered folder, so kohya would "
        "skip them. They are stored with the repeats of a folder above them, or else with one.",
        "To leave them out",
        {"exclude": sorted(patterns)},
    )


def regularisation_images(inventory: Inventory) -> Doubt | None:
    """Find a project's `reg/` beside its `img/`, which kohya does not train on in the same way."""
    prefixes = {folder.prefix for folder in _numbered_folders(inventory).values()}
    parents = {prefix[: prefix.rfind("/", 0, -1) + 1] for prefix in prefixes}
    found = sorted(each for each in parents if _REGULARISATION_WORDS.intersection(words_of(each)))
    if not found or len(found) == len(parents):
        return None
    return Doubt(
        f"{abridge(found, 3)} seems to hold regularisation images, which are stored as samples.",
        "To leave them out",
        {"exclude": list(map(as_literal_pattern, found))},
    )


def years_as_repeats(inventory: Inventory) -> Doubt | None:
    for folder in _numbered_folders(inventory).values():
        if folder.repeats in YEARS:
            finding = (
                f"The folder {folder.name} gives {folder.repeats:,} repeats, but may be a date."
            )
            return Doubt(finding, "To repeat nothing", {"repeats": False})
    return None


def _numbered_folders(inventory: Inventory) -> dict[str, RepeatFolder]:
    context = inventory.context
    prefixes = inventory.folders if context.rules.repeats else ()
    return {prefix: found for prefix in prefixes if (found := repeat_folder(context, prefix))}
