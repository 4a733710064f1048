"""These rules find captions that are not read, and texts that are no captions."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import Any

from latent_assets.errors import abridge
from latent_assets.sources.captions.parsing import CAPTION_FIELDS
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import METADATA_TABLES, words_of
from latent_assets.sources.layout.columns import (
    CAPTION_WORDS,
    LABEL_WORDS,
    OTHER_WORDS,
    are_prose,
    are_sentences,
    records_of_samples,
    subject,
)
from latent_assets.sources.layout.inventory import (
    FILES_OPENED,
    Inventory,
    Records,
    has_a_tables_name,
    split_key,
    spread,
)
from latent_assets.sources.tables.formats import as_path
from latent_assets.sources.tables.lists import SECOND_CELL

_NOT_CAPTION_ENDINGS = (
    *("json", "xml", "xmp", "yaml", "yml", "csv", "md", "html", "svg"),
    *("cue", "log", "cls", "cls.txt"),
)
_CAPTION_FOLDERS = ("captions", "texts", "txt", "prompts")
_DOCUMENT = re.compile(
    r"readme|licen[cs]e|copying|notes?|credits?|classes|labels|wnids|words", re.I
)


def unread_caption_files(inventory: Inventory) -> Doubt | None:
    """Find texts that are named for the samples, under another ending or in another folder."""
    if not _lacks_captions(inventory):
        return None
    for ending, files in inventory.beside_samples.items():
        if ending.endswith(_NOT_CAPTION_ENDINGS):
            continue
        is_named_so = not CAPTION_WORDS.isdisjoint(words_of(ending))
        if _hold_prose(inventory, files) or (is_named_so and _may_be_captions(inventory, files)):
            finding = (
                f"Files such as {', '.join(files[:3])} seem to hold captions, which are not read."
            )
            return Doubt(finding, "To read them", {"members": {"caption": ending}})
    by_folder = defaultdict(list)
    for file in spread([*inventory.unpaired, *inventory.others.examples], 200):
        if folder := _folder_in_the_place_of_a_samples(inventory, file):
            by_folder[folder, file.rpartition(".")[2].lower()].append(file)
    for (folder, ending), files in by_folder.items():
        if ending not in _NOT_CAPTION_ENDINGS and _hold_prose(inventory, files):
            settings: dict[str, Any] = {"captions": {"in_folder": folder}}
            if ending not in ("txt", "caption"):
                settings["members"] = {"caption": ending}
            finding = f"Caption files such as {', '.join(files[:3])} lie apart from their samples."
            return Doubt(finding, "To read them", settings)
    return None


def unread_caption_column(inventory: Inventory) -> Doubt | None:
    """Find a column of captions in a Parquet file, in the samples' JSON files or in a table."""
    if not _lacks_captions(inventory):
        return None
    for records, settings in records_of_samples(inventory):
        column = _caption_column(records, inventory.context.rules.captions.are_needed)
        # COCO's captions follow the list of all its images, too far down to be seen.
        is_coco = records.kind == "table" and {"coco_url", "flickr_url"} & {*records.columns}
        if not (column or (is_coco and "captions" in words_of(posixpath.basename(records.name)))):
            continue
        if records.kind == "metadata" and str(column).lower() in CAPTION_FIELDS:
            continue  # This column is read, so another rule says why it gives no captions.
        captions: dict[str, str] = {}
        if records.table and records.kind == "table":
            captions = _where_table_is(inventory, records)
        is_said = inventory.context.rules.captions.settings.several
        if not is_said and (not column or _has_several(records, column)):
            captions["several"] = "first"
        if column and column.lower() not in (*CAPTION_FIELDS, SECOND_CELL):
            settings["columns"] = settings.get("columns", {}) | {"caption": column}
        elif records.kind == "sidecars":
            settings["members"] = {"caption": "json"}
        if captions:
            settings["captions"] = captions
        if settings:
            finding = f"{subject(records, column)} seems to hold captions, which are not read."
            if "several" in captions:
                finding += " With `several: all` in the place of `first`, a sample keeps them all."
            if inventory.archive and records.name.lower() in METADATA_TABLES:
                return Doubt(f"{finding} Put it in the archive.", "Or else", settings)
            return Doubt(finding, "To read them", settings)
    return None


def captions_outside_the_source(inventory: Inventory) -> Doubt | None:
    """Find a folder of captions beside a source on disk, which is the folder of the images."""
    root = inventory.context.root
    if inventory.archive or not inventory.count or not isinstance(root, Path):
        return None
    if not _lacks_captions(inventory):
        return None
    stem = inventory.some_keys[0].rpartition(".")[0]
    for folder in _CAPTION_FOLDERS:
        if _hold_prose(inventory, [f"../{folder}/{stem}.txt"]):
            return Doubt(
                f"The captions in {root.parent / folder} lie outside the source.",
                "To read them with all that lies beside them",
                {"source": str(root.parent), "captions": {"in_folder": folder}},
            )
    return None


def lists_of_captions(inventory: Inventory) -> Doubt | None:
    """Find lists in the column that the captions are read from."""
    rules = inventory.context.rules.captions
    if not rules.are_read or rules.are_needed:
        return None
    for records in inventory.own_records:
        for column in records.columns:
            is_read = inventory.archive or records.kind != "sidecars"
            if is_read and column.lower() in CAPTION_FIELDS and _has_lists(records, column):
                return several_captions(f"{subject(records, column)} holds several captions.")
    return None


def several_captions(finding: str) -> Doubt:
    finding += " Such lists are left out, unless `captions.several` is first, join or all."
    return Doubt(finding, "To take the first", {"captions": {"several": "first"}})


def unpaired_captions(inventory: Inventory) -> Doubt | None:
    """Find caption files that miss their samples, as by a doubled ending or by letter case."""
    files = [
        f for f in inventory.unpaired if not _DOCUMENT.fullmatch(split_key(f)[1].partition(".")[0])
    ]
    near = [file for file in spread(files, 50) if _nearly_names_a_sample(inventory, file)]
    if near and _may_be_captions(inventory, near):
        return Doubt(
            f"Caption files such as {', '.join(near[:3])} match no sample, though their names "
            "nearly do. Rename them: `a.jpg` takes `a.txt`, in the same case and Unicode form."
        )
    if not (inventory.is_whole and inventory.caption_origin):
        return None
    folders = {split_key(file)[0] for file in inventory.sidecars}
    strays = [file for file in files if split_key(file)[0] in folders]
    strays = [file for file in strays if not has_a_tables_name(split_key(file)[1])]
    if inventory.context.rules.key_filter.exclude:
        strays = [f for f in spread(strays, 50) if not _has_an_excluded_sample(inventory, f)]
    is_unseen = inventory.archive and not any(map(inventory.text_in, strays[:FILES_OPENED]))
    if strays and (is_unseen or _hold_prose(inventory, strays)):
        return Doubt(f"These caption files match no sample: {abridge(strays, 3)}.")
    return None


def boxes_as_captions(inventory: Inventory) -> Doubt | None:
    """Find text files that hold an object detector's boxes, as YOLO's do."""
    files = [file for file in inventory.sidecars if not file.lower().endswith(".json")]
    texts = {file: inventory.text_in(file) for file in files[:FILES_OPENED]}
    filled = [file for file, text in texts.items() if text]
    if not (filled and all(_holds_boxes(texts[file]) for file in filled)):
        return None
    finding = f"Files such as {', '.join(filled[:3])} hold boxes, but are stored as captions."
    return Doubt(finding, "To store none", {"captions": False})


def _lacks_captions(inventory: Inventory) -> bool:
    return inventory.context.rules.captions.are_read and not inventory.caption_origin


def _caption_column(records: Records, is_needed: bool) -> str | None:
    """Choose by the heading, then by the texts. A needed caption may be the only text there is."""
    texts = {}
    for column in records.columns:
        cells = [cell[0] if isinstance(cell, list) else cell for cell in records.values(column)]
        is_text = cells and all(isinstance(cell, str) for cell in cells)
        # The texts in a list of objects, such as `objects.text`, are about parts of a sample.
        outer, dot, _ = column.partition(".")
        if dot and any(isinstance(cell, list) for cell in records.values(column)):
            is_text = is_text and outer.lower() in CAPTION_WORDS
        if is_text and (OTHER_WORDS | LABEL_WORDS).isdisjoint(words_of(column)):
            texts[column] = cells
    usual = (column for column in texts if column.lower() in CAPTION_FIELDS)
    named = (
        c
        for c in texts
        if CAPTION_WORDS.intersection(words_of(c)) and re.search(r"[^\W\d]", texts[c][0])
    )
    written = (column for column in texts if are_sentences(texts[column]))
    lone = list(texts) if is_needed and len(texts) == 1 and records.kind == "parquet" else []
    return next(chain(usual, named, written, lone), None)


def _has_lists(records: Records, column: str) -> bool:
    return any(isinstance(cell, list) and len(cell) > 1 for cell in records.values(column))


def _has_several(records: Records, column: str) -> bool:
    if _has_lists(records, column):
        return True
    file_column = records.table and records.table.file_column(records.columns)
    first: dict[str | None, Any] = {}
    for row in records.rows if file_column else ():
        caption = row.get(column)
        if caption and first.setdefault(as_path(row.get(file_column or "")), caption) != caption:
            return True
    return False


def _where_table_is(inventory: Inventory, records: Records) -> dict[str, str]:
    """Return the keys of `captions` that name a table, or all tables of its kind."""
    assert records.table
    name = posixpath.basename(records.name)
    glob = re.sub(r"\d+", "*", re.sub(r"[][*?]", r"[\g<0>]", name))
    is_inside = inventory.archive and records.name.startswith(f"{inventory.archive}/")
    alike = [f for f in inventory.others.examples if fnmatchcase(posixpath.basename(f), glob)]
    folder = posixpath.dirname(records.name)
    first = posixpath.join(folder, as_path(records.rows[0]["file_name"]) or "")
    is_for_its_folder = inventory.is_sample(first) or inventory.names_with_stem(*split_key(first))
    if (is_inside or len(alike) > 1) and is_for_its_folder:
        return {"table_names": glob}
    return {"table": records.table.name}


def _hold_prose(inventory: Inventory, files: Sequence[str]) -> bool:
    texts = [text for file in files[:FILES_OPENED] if (text := inventory.text_in(file))]
    return are_prose(texts) and not any(map(_holds_boxes, texts))


def _has_an_excluded_sample(inventory: Inventory, file: str) -> bool:
    options, stem = inventory.context.rules, file.rpartition(".")[0]
    suffixes = ["", *options.content.suffixes, *map(str.upper, options.content.suffixes)]
    return any(options.key_filter.excludes(stem + suffix) for suffix in suffixes)


def _may_be_captions(inventory: Inventory, files: Sequence[str]) -> bool:
    """Tell whether the files hold words, or lie in an archive that did not show them."""
    texts = [text for file in files[:FILES_OPENED] if (text := inventory.text_in(file))]
    if not texts:
        return inventory.archive is not None
    return any(re.search(r"[^\W\d_]{2}", text) and not _holds_boxes(text) for text in texts)


def _holds_boxes(text: str) -> bool:
    def is_box(line: str) -> bool:
        cells = re.split(r"[\s,;]+", line.strip())
        numbers = [bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", cell)) for cell in cells]
        # ICDAR follows the four corners of a box with the text that it shows.
        return sum(numbers) >= max(4, len(cells) - 1) or sum(numbers[:8]) == 8

    return all(map(is_box, filter(str.strip, text.splitlines()[:8])))


def _folder_in_the_place_of_a_samples(inventory: Inventory, file: str) -> str | None:
    """Return the folder of a file that is named for a sample in a neighbouring folder."""
    prefix, name = split_key(file)
    stem, folders = name.rpartition(".")[0], prefix.split("/")[:-1]
    places = [(split_key(prefix[:-1])[0], folders[-1])] if folders else []
    for other in islice(inventory.folders, 50):
        pairs = list(zip(folders, other.split("/")[:-1], strict=False))
        differing = [ours for ours, theirs in pairs if ours != theirs]
        if len(differing) == 1 and other.count("/") == len(folders):
            places.append((other, differing[0]))
    for place, folder in places:
        if inventory.names_with_stem(place, stem) or inventory.is_sample(place + stem):
            return folder
    return None


def _nearly_names_a_sample(inventory: Inventory, file: str) -> bool:
    def plain(text: str) -> str:
        return unicodedata.normalize("NFC", text).casefold().strip()

    prefix, name = split_key(file)
    stem = name.rpartition(".")[0]
    starts = {stem, *(stem[: found.start()] for found in re.finditer(r"[-_. ](?=[A-Za-z])", stem))}
    spellings = {
        unicodedata.normalize(form, text)
        for s in starts
        for text in (s, s.lower(), s.upper(), s.strip())
        for form in ("NFC", "NFD")
    }
    if any(inventory.names_with_stem(prefix, spelling) for spelling in spellings):
        return True
    return plain(stem) in {
        plain(other.rpartition(".")[0]) for other in inventory.folders.get(prefix, ())[:200]
    }
