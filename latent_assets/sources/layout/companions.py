"""These rules find masks, depth maps, control images and thumbnails that are taken for samples.

A word alone proves nothing, since datasets have classes such as `mask` and `normal`. So each rule
also looks for the samples that the files accompany.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from latent_assets.errors import abridge
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import IMAGES, suffix_of, words_of
from latent_assets.sources.layout.columns import records_of_samples, samples_in_column
from latent_assets.sources.layout.inventory import Inventory, folders_down_to, split_key
from latent_assets.sources.members import without_archive_suffix
from latent_assets.sources.selection import as_literal_pattern, escape_pattern
from latent_assets.sources.tables.lists import FILE_NAME, has_media_suffix

_COMPANION_WORDS = {
    *("masks", "masklabel", "condlabel", "seg", "segs", "segm", "segmap", "segmaps", "semantic"),
    *("segmentation", "segmentations", "panoptic", "depth", "depths", "depthmap", "depthmaps"),
    *("disparity", "canny", "openpose", "lineart", "controls", "conditioning", "mattes", "trimap"),
    *("trimaps", "thumbs", "thumbnail", "thumbnails", "gt", "groundtruth", "truth", "annotation"),
    *("annotations", "anno", "labels"),
}
# A class or an ordinary file may have one of these names too.
_DOUBTFUL_WORDS = {
    *("mask", "label", "control", "normal", "normals", "edge", "edges", "pose", "alpha", "matte"),
    *("thumb", "preview", "previews", "parts", "instance", "hint", "cond", "source", "small"),
}
_ALL_WORDS = _COMPANION_WORDS | _DOUBTFUL_WORDS
_SAMPLE_WORDS = ("image", "images", "img", "imgs", "rgb", "color", "photo", "photos", "target")
_JPEG = (".jpg", ".jpeg")
_ANY_WORD = re.compile("|".join(sorted(_ALL_WORDS)))
_SEPARATOR = re.compile(r"[-_. ]")
_FIRST_OF_A_COUNT = re.compile(r"\D*0*[01]\D*")
_PIXEL_SIZE = re.compile(r"[-_]\d+x\d+$")
_MAX_SIBLINGS = 8
_FILES_COMPARED = 8


def companions_by_name(inventory: Inventory) -> Doubt | None:
    """Find files such as `a_mask.png` or `mask_1.png` beside their samples."""
    found: dict[str, list[str]] = defaultdict(list)
    for key in inventory.affordable_keys():
        prefix, name = split_key(key)
        if _ANY_WORD.search(name.lower()) and (pattern := _pattern_of(inventory, prefix, name)):
            found[pattern].append(key)
    keys = [key for some in found.values() for key in some]
    # A mask is seldom a JPEG, so a single `face_mask.jpg` beside `face.jpg` is a photo.
    if len(keys) == 1 and suffix_of(keys[0]) in _JPEG and "mask" in words_of(split_key(keys[0])[1]):
        return None
    return _doubt(inventory, keys, sorted(found)) if found else None


def companions_by_folder(inventory: Inventory) -> Doubt | None:
    """Find folders such as `masks/` beside the samples' folder, or inside it.

    An archive that was looked into counts as a folder, so `masks.zip` is found beside `images.zip`.
    """
    if inventory.opened:
        every = [inventory, *inventory.opened]
        folders = {prefix: names for each in every for prefix, names in each.folders.items()}
        inventory = Inventory(inventory.context, folders, inventory.opened[0].archive)
    suspects: dict[str, str] = {}
    for prefix in inventory.folders:
        if _ANY_WORD.search(prefix.lower()):
            for folder in folders_down_to(prefix):
                suspects.setdefault(folder, prefix)
    subfolders: dict[str, set[str]] = defaultdict(set)
    for prefix in inventory.folders if suspects else ():
        for folder in folders_down_to(prefix):
            subfolders[split_key(folder[:-1])[0]].add(folder)
    found: dict[str, str] = {}
    for folder, prefix in suspects.items():
        siblings = subfolders[split_key(folder[:-1])[0]] - {folder}
        is_new = found.keys().isdisjoint(folders_down_to(folder))
        if is_new and _holds_companions(inventory, folder, prefix, siblings):
            found[folder] = prefix + inventory.folders[prefix][0]
    names = {posixpath.basename(folder[:-1]) for folder in found}
    patterns = sorted(set(map(_folder_pattern, names)))
    return _doubt(inventory, list(found.values()), patterns) if found else None


def companions_in_a_table(inventory: Inventory) -> Doubt | None:
    """Find the files that a table names in a second column, beside each row's sample."""
    for records, _ in records_of_samples(inventory):
        if not records.table:
            continue
        main = FILE_NAME if records.kind == "table" else records.table.file_column(records.columns)
        samples = samples_in_column(inventory, records, main or FILE_NAME)
        for column in records.columns:
            if not any(has_media_suffix(str(cell)) for cell in records.values(column)):
                continue
            if others := sorted({*samples_in_column(inventory, records, column)} - {*samples}):
                doubt = _doubt(inventory, others, _patterns_between(others, samples))
                finding = f"{doubt.finding} {records.name} has them as {column}."
                return doubt._replace(finding=finding)
    return None


def second_file_of_each(inventory: Inventory) -> Doubt | None:
    """Find an ending of any kind that gives many samples a twin, as `.png` does beside `.jpg`."""
    twins: dict[str, list[str]] = defaultdict(list)
    few_folders = list(inventory.folders) if len(inventory.folders) <= _MAX_SIBLINGS else []
    for key in inventory.some_keys:
        prefix, name = split_key(key)
        for separator in _SEPARATOR.finditer(name):
            stem, ending = name[: separator.start()], name[separator.start() :]
            addition = ending.rpartition(".")[0]
            if re.search(r"\d", _PIXEL_SIZE.sub("", addition)):
                continue
            # Two classes may have files of one name, but a PNG that adds to that name is a mask.
            places = [prefix, *few_folders] if addition and suffix_of(name) == ".png" else [prefix]
            originals = next(filter(None, (inventory.names_with_stem(p, stem) for p in places)), [])
            if originals and min(originals, key=_jpeg_first) != name:
                twins[ending].append(key)
                break
    endings = []
    for ending, keys in sorted(twins.items()):
        alike = sum(key.endswith(ending) for key in inventory.some_keys)
        if len(keys) >= max(2, len(inventory.some_keys) / 5, 0.9 * alike):
            endings.append(ending)
    if not endings:
        return None
    patterns = [f"*{escape_pattern(ending)}" for ending in endings]
    # A folder that the endings would leave empty must go too, or it would still be a class.
    for prefix in filter(None, few_folders):
        if all(name.endswith(tuple(endings)) for name in inventory.folders[prefix]):
            patterns.append(as_literal_pattern(prefix))
    return Doubt(
        f"Many samples have a second file of their name, such as {abridge(twins[endings[0]], 3)}. "
        f"Those may be masks or copies, but are stored as samples.{_pairing_hint(inventory)}",
        "To leave them out",
        {"exclude": patterns},
    )


def _pairing_hint(inventory: Inventory) -> str:
    """Name the keys that pair such files with their samples, if this source could use them."""
    if inventory.archive or inventory.context.rules.content != IMAGES:
        return ""
    return " The recipe's `mask` and `controls` pair such files with their samples."


def _doubt(inventory: Inventory, keys: Sequence[str], patterns: Sequence[str]) -> Doubt:
    return Doubt(
        f"Files such as {', '.join(keys[:3])} look like masks, control images or thumbnails of "
        f"other samples, but are stored as samples themselves.{_pairing_hint(inventory)}",
        "To leave them out",
        {"exclude": list(patterns)} if patterns else {},
    )


def _pattern_of(inventory: Inventory, prefix: str, name: str) -> str | None:
    """Return the pattern that matches a companion and its like, or None if it is no companion."""
    stem = name.rpartition(".")[0]
    parent, folder = split_key(prefix[:-1])
    for word in re.finditer(r"[A-Za-z]+", stem):
        if _ALL_WORDS.isdisjoint(words_of(word[0])):
            continue
        before, after = stem[: word.start()], stem[word.end() :]
        # The sample has the name without the word, or with a word such as `image` in its place.
        stems = [before + other + after for other in _SAMPLE_WORDS]
        if before and after and word[0].lower() in _COMPANION_WORDS:  # NYU has `sync_depth_1`.
            stems += [other + after for other in _SAMPLE_WORDS]
        stems.append(before.rstrip("-_. ") or after.lstrip("-_. "))
        has_twin = any(inventory.names_with_stem(prefix, other) for other in stems if other)
        if not after and word[0].lower() in ("mask", *_COMPANION_WORDS):
            has_twin = has_twin or _has_a_twin_in_another_format(inventory, prefix, name, before)
        # ADE20K keeps the masks of `a.jpg` in the folder `a/`.
        if has_twin or (folder and inventory.names_with_stem(parent, folder)):
            if not before:
                return f"{escape_pattern(stem[: word.end() + 1]).rstrip('0123456789')}*"
            start = word.start() - 1 if _SEPARATOR.match(before[-1]) else word.start()
            if after:
                # The pattern must spare a sample that only has the word, as `sea_depth_gauge` does.
                middle = stem[start : word.end()] + after[: 2 if after[1:2].isdecimal() else 1]
                middle = re.sub(r"\d$", "[0-9]", escape_pattern(middle))
                return f"*{middle}*{escape_pattern(name[len(stem) :])}"
            return f"*{escape_pattern(name[start:])}"
    return None


def _holds_companions(
    inventory: Inventory, folder: str, filled: str, siblings: Collection[str]
) -> bool:
    """Judge a folder by its name, its siblings, and the files in its subfolder `filled`."""
    parent, name = split_key(folder[:-1])
    words = set(words_of(name))
    is_certain = bool(words & _COMPANION_WORDS)
    if not (is_certain or (words & _DOUBTFUL_WORDS and words.isdisjoint(_SAMPLE_WORDS))):
        return False
    files = inventory.folders[filled][:_FILES_COMPARED]
    if any(_twins(inventory, parent, files)):
        return True
    others, of_samples = [], []
    for sibling in siblings if len(siblings) <= _MAX_SIBLINGS else ():
        sibling_words = set(words_of(sibling.removeprefix(parent)))
        if not sibling_words & (_COMPANION_WORDS | (words & _ALL_WORDS)):
            others.append(sibling)
            if sibling_words.intersection(_SAMPLE_WORDS):
                of_samples.append(sibling)
    # `images/` and `masks/` are a dataset's parts, but beside `receipts/` they may be classes.
    are_parts = bool(others) and others == of_samples
    if are_parts and is_certain:
        return True
    # Each class may count its files from 0 or 1, so that equal names prove nothing.
    is_counted = bool(_FIRST_OF_A_COUNT.fullmatch(files[0].rpartition(".")[0]))
    for sibling in others if is_certain and len(siblings) == 1 else of_samples:
        for place in (sibling + filled.removeprefix(folder), sibling):
            for file, twin in _twins(inventory, place, files):
                if are_parts or file != twin or not is_counted:
                    return True
    return False


def _twins(inventory: Inventory, prefix: str, files: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each file with the samples of a folder whose stem its name starts with."""
    for file in files:
        for separator in _SEPARATOR.finditer(file):
            for twin in inventory.names_with_stem(prefix, file[: separator.start()]):
                yield file, twin


def _has_a_twin_in_another_format(inventory: Inventory, prefix: str, name: str, start: str) -> bool:
    """Tell whether a sample shares a file's number, as `10_sat.jpg` does with `10_mask.png`."""
    if not re.search(r"\d[-_. ]$", start):
        return False
    others = islice(inventory.names_starting_with(prefix, start), _FILES_COMPARED)
    return suffix_of(name) == ".png" and any(suffix_of(other) != ".png" for other in others)


def _folder_pattern(name: str) -> str:
    """Return the pattern for a folder, or for an archive and the others of its numbered set."""
    pattern = f"{escape_pattern(name)}/"
    return pattern if without_archive_suffix(name) == name else re.sub(r"\d+", "[0-9]*", pattern)


def _patterns_between(keys: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return a pattern that matches `keys` and none of `others`, by their folder, start or end."""
    folder = split_key(posixpath.commonprefix(list(keys)))[0]
    if folder and not any(other.startswith(folder) for other in others):
        return [as_literal_pattern(folder)]
    names, other_names = ([split_key(key)[1] for key in each] for each in (keys, others))
    start = posixpath.commonprefix(names).rstrip("0123456789")
    if start and not any(name.startswith(start) for name in other_names):
        return [f"{escape_pattern(start)}*"]
    end = posixpath.commonprefix([name[::-1] for name in names])[::-1].lstrip("0123456789")
    if end and not any(name.endswith(end) for name in other_names):
        return [f"*{escape_pattern(end)}"]
    return []


def _jpeg_first(name: str) -> tuple[bool, str]:
    return suffix_of(name) not in (*_JPEG, ".wav", ".flac"), name
