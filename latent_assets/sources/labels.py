"""This module finds the samples' class labels.

A label comes from a class folder, from edm2's and REPA's `dataset.json`, from a WebDataset member
or from a Parquet column. The recipe's `label_map` can replace any of these.
"""

import csv
import io
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from latent_assets.errors import RecipeError, SourceError, abridge, get_logger
from latent_assets.hashing import digest_json
from latent_assets.recipe import user_files
from latent_assets.sources.contract import NO_LABEL, size_problem
from latent_assets.sources.file_types import NUMBERED_FILE, SPLIT_NAME
from latent_assets.sources.paths import SourcePath, join_key, open_seekable
from latent_assets.sources.table_rows import TableReader, long_csv_fields
from latent_assets.strictness import warn_or_refuse

logger = get_logger(__name__)

DATASET_JSON = "dataset.json"

_LABEL = re.compile(r"-1|[0-9]{1,18}")
_MAX_MAP_BYTES = 2**26
_MAP_HEADER = ("from", "to")
_MAP_DELIMITERS = ",;\t "


class LabelMap:
    """A label map is the user's table that turns labels, or class folders' names, into numbers.

    Its file has two columns of text, or a JSON object, or a JSON list indexed by the old label.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        parse = self._parse_json if path.suffix.lower() == ".json" else self._parse_csv
        self._labels: dict[str, int] = {}
        for row in parse(self._read_text()):
            self._add(row)
        if not self._labels:
            raise RecipeError(f"{path} maps no label.")
        self.digest = digest_json(self._labels)

    def look_up(self, label: str, holder: str) -> int:
        """Return the number that `label` becomes. An error names `holder` as having the label."""
        # A label file may pad its number with zeros where the table does not.
        for spelling in (label, re.sub(r"^0+(?=\d+$)", "", label)):
            if spelling in self._labels:
                return self._labels[spelling]
        raise SourceError(f"{holder} has the label {label[:40]!r}, which {self._path} lacks.")

    def _read_text(self) -> str:
        try:
            data = user_files.read_file_or_pipe(self._path, _MAX_MAP_BYTES + 1)
            if len(data) > _MAX_MAP_BYTES:
                raise RecipeError(
                    f"{self._path} is over the limit of {_MAX_MAP_BYTES:,} bytes for a label_map. "
                    "Is it the right file? It needs one row for each class."
                )
            return user_files.decode_text(data)
        except OSError as error:
            raise RecipeError(f"cannot read label_map {self._path}: {error.strerror}.") from None
        except UnicodeError:
            raise RecipeError(f"{self._path} is not UTF-8 text. Save it as UTF-8.") from None

    def _parse_json(self, text: str) -> list[list[str]]:
        # As a tuple of pairs, an object keeps a repeated key and can be told from a list.
        document = _parse_json(text, self._path, RecipeError, make_object=tuple)
        if not isinstance(document, tuple | list):
            raise RecipeError(f"{self._path} must hold an object or a list.")
        pairs = enumerate(document) if isinstance(document, list) else document
        return [[str(old), str(new)] for old, new in pairs]

    def _parse_csv(self, text: str) -> list[list[str]]:
        text = re.sub(r"\A\s*sep=.\r?\n", "", text)  # Excel names its delimiter in such a line.
        reader = TableReader(io.StringIO(text, newline=""), self._refuse_long_row, strict=False)
        with long_csv_fields():
            try:
                if table := reader.find_header(_MAP_DELIMITERS, _is_map_header, _is_mapping):
                    return [_mapping_cells(table.header, row) for row in table.rows]
                readings = [
                    [list(filter(None, row)) for row in reader.csv_rows(delimiter)]
                    for delimiter in _MAP_DELIMITERS
                ]
            except csv.Error as error:
                raise RecipeError(f"{self._path} is not a table ({error}).") from None
        # Without a header, the delimiter is the one that gives the most rows of two cells.
        return max(readings, key=lambda rows: sum(len(row) == 2 for row in rows))

    def _refuse_long_row(self, problem: str) -> NoReturn:
        raise RecipeError(f"{self._path}, {problem}")

    def _add(self, row: list[str]) -> None:
        # A header with other names is refused too, as it could hide that the columns are swapped.
        if not _is_mapping(row):
            raise RecipeError(
                f"{self._path} has the row {row!r:.200}. Each must hold a label and the whole "
                "number that it becomes, and a header must read `from,to`."
            )
        number = int(row[1].removesuffix(".0"))
        if self._labels.setdefault(row[0], number) != number:
            raise RecipeError(f"{self._path} maps {row[0]!r} to two numbers. Keep one.")


def _is_map_header(row: list[str]) -> bool:
    return all(row.count(name) == 1 for name in _MAP_HEADER)


def _is_mapping(row: list[str]) -> bool:
    # pandas writes 7 as 7.0 in a column that had a gap.
    return len(row) == 2 and bool(_LABEL.fullmatch(row[1].removesuffix(".0")))


def _mapping_cells(header: list[str], row: list[str]) -> list[str]:
    """Return the `from` and `to` cells, plus any extra cells, so that `_add` rejects the row."""
    named = dict(zip(map(str.lower, header), row, strict=False))
    return list(filter(None, [*map(named.get, _MAP_HEADER), *row[len(header) :]]))


def parse_label(value: object, holder: str, label_map: LabelMap | None) -> int:
    """Return the label that a value stands for. An error names `holder` as having the value."""
    text = str(value)
    if label_map:
        return label_map.look_up(text, holder)
    if not _LABEL.fullmatch(text):
        raise SourceError(
            f"{holder} holds {text[:40]!r}, but a label must be a whole number from 0. "
            "`label_map` can turn names into numbers."
        )
    return int(text)


def parse_label_member(data: bytes, key: str, label_map: LabelMap | None) -> int:
    """Return the label in an archive's member, which is text or an npy file of one value."""
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        text = data.decode(user_files.encoding_of(data), "replace")
        return parse_label(text.strip(), key, label_map)
    try:
        value = np.load(io.BytesIO(data), allow_pickle=False).item()
    except Exception as error:  # numpy raises many types on a damaged header.
        raise SourceError(f"{key} is not an array of one label ({error}).") from None
    is_whole = isinstance(value, float) and value.is_integer()
    return parse_label(int(value) if is_whole else value, key, label_map)


def parse_dataset_json(data: bytes, name: str, label_map: LabelMap | None) -> dict[str, int]:
    """Return the labels by path below the file's folder. A file about something else has none."""
    document = _parse_json(data, name, SourceError)
    if not isinstance(document, dict):
        return {}
    pairs = document.get("labels") or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs
    ):
        raise SourceError(f"the labels in {name} are not a list of [path, label] pairs.")
    labels: dict[str, int] = {}
    for path, value in pairs:
        # A plain number needs no parsing, and there can be millions.
        is_plain = type(value) is int and 0 <= value < 2**63 and not label_map
        label = value if is_plain else parse_label(value, f"{name}, for {path},", label_map)
        if labels.setdefault(path.replace("\\", "/").removeprefix("./"), label) != label:
            raise SourceError(f"{name} gives {path} two labels. Keep one.")
    return labels


def _parse_json(
    text: str | bytes, name: object, error_type: type[Exception], make_object: Any = None
) -> Any:
    try:
        return user_files.parse_json(text, make_object)
    except user_files.TooDeepError as error:
        raise error_type(f"{name} cannot be read, as {error}. Flatten it or remove it.") from None
    except ValueError as error:
        raise error_type(f"{name} is not JSON ({error}). Mend it or remove it.") from None


@dataclass(frozen=True)
class Classes:
    """Classes give loose files their labels. A file's class is its first folder below its base.

    Attributes:
        bases: The roots of the source's parts, as prefixes of keys: `""` or `"part/train/"`.
        by_folder: The label of each class folder, by its name.
        by_key: The labels that a `dataset.json` gives, which override those of the folders.
    """

    bases: Collection[str]
    by_folder: Mapping[str, int] = field(default_factory=dict)
    by_key: Mapping[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Return the folder names by label, or `[]` unless they map one-to-one to 0, 1, 2, ..."""
        names = sorted(self.by_folder, key=self.by_folder.__getitem__)
        is_numbered = all(self.by_folder[name] == label for label, name in enumerate(names))
        return names if is_numbered and not self.by_key else []

    def label(self, key: str) -> int:
        if key in self.by_key:
            return self.by_key[key]
        return self.by_folder.get(self.folder_of(key), NO_LABEL)

    def labels(self, keys: Sequence[str]) -> list[int]:
        """Return the labels of many keys, with one look-up for each folder."""
        if self.by_key:
            return list(map(self.label, keys))
        folders = [key.rpartition("/")[0] for key in keys]
        labels = {folder: self.label(f"{folder}/") for folder in set(folders)}
        return [labels[folder] for folder in folders]

    def folder_of(self, key: str) -> str:
        """Return the name of the key's class folder, or `""` if it lies directly in its base."""
        start = 0
        while (slash := key.find("/", start)) >= 0:
            if key[:start] in self.bases:
                return key[start:slash]
            start = slash + 1
        return ""


@dataclass(frozen=True)
class LabelFinder:
    """This finder labels the loose files of a source. `bases` are as in `Classes`, and sorted."""

    root: SourcePath
    bases: Sequence[str]
    split: str | None
    label_map: LabelMap | None
    strict: bool

    def find(
        self, samples: Sequence[str], archives: Sequence[str], folders: Mapping[str, bool]
    ) -> Classes:
        """Label each part of the source from its `dataset.json`, or else by its class folders.

        `folders` tells for each folder, named with a final slash, whether it leads to a store.
        """
        by_key: dict[str, int] = {}
        bases_of_classes, numbered = set(), _numbered_bases(samples)
        for base in self.bases:
            if listed := self.listed_in(base) or self._listed_above_split(base):
                by_key |= listed
            elif base in numbered:
                self.warn_if_list_is_missing(base)
            else:
                bases_of_classes.add(base)

        folder_of = Classes(bases_of_classes).folder_of
        parents = {key.rpartition("/")[0] for key in samples}
        filled = {folder_of(f"{parent}/") for parent in parents} - {""}
        in_use = (filled | set(map(folder_of, archives))) - {""}
        self._refuse_splits(in_use)
        with_stores = {folder_of(folder) for folder, has_store in folders.items() if has_store}
        empty = set(map(folder_of, folders)) - in_use - with_stores - {""}
        return Classes(bases_of_classes, self._number_classes(filled, empty), by_key)

    def listed_in(self, prefix: str) -> dict[str, int]:
        """Return the labels in the `dataset.json` of a folder below the root, by key."""
        listed = self._read_list(join_key(self.root, prefix))
        return {prefix + path: label for path, label in listed.items()}

    def warn_if_list_is_missing(self, prefix: str) -> None:
        if not (path := join_key(self.root, prefix) / DATASET_JSON).exists():
            doubt = f"{path} is missing, so there are no labels. Was that cache finished?"
            warn_or_refuse(doubt, strict=self.strict)

    def _listed_above_split(self, base: str) -> dict[str, int]:
        if not (split := Path(self.split or "").parts):
            return {}
        try:
            listed = self._read_list(join_key(self.root, base).parents[len(split) - 1])
        except SourceError as error:  # Outside the split, the file may be about something else.
            logger.warning("The labels above the split are not used: %s", error)
            return {}
        prefix = "/".join([*split, ""])
        return {base + k.removeprefix(prefix): n for k, n in listed.items() if k.startswith(prefix)}

    def _read_list(self, folder: SourcePath) -> dict[str, int]:
        path = folder / DATASET_JSON
        if not path.exists() or path.is_dir():
            return {}
        with open_seekable(path) as file:
            if problem := size_problem(file.seek(0, os.SEEK_END)):
                raise SourceError(f"cannot read the labels in {path}: {problem}.")
            file.seek(0)
            return parse_dataset_json(file.read(), str(path), self.label_map)

    def _refuse_splits(self, folders: set[str]) -> None:
        splits = [f"{name}/" for name in sorted(folders) if SPLIT_NAME.fullmatch(name)]
        # One such name among others is a class: many datasets have pictures of trains.
        if len(splits) > 1 or (splits and len(folders) == 1):
            raise SourceError(
                f"{self.root} holds {' and '.join(splits)}, which look like splits, not classes. "
                "Which one is meant? Name it in `split`, or give it as the source. "
                "To use several, give them as a list."
            )

    def _number_classes(self, filled: set[str], empty: set[str]) -> dict[str, int]:
        """Number the class folders. An empty one still takes up a number, as in torchvision."""
        if not filled:
            return {}
        if empty:
            doubt = f"These class folders hold no samples: {abridge(sorted(empty))}."
            warn_or_refuse(doubt, strict=self.strict)
        names = sorted(filled | empty)
        logger.info("Class folders (%d): %s.", len(names), abridge(names))
        if self.label_map:
            return {name: self.label_map.look_up(name, f"{name}/") for name in sorted(filled)}
        return {name: label for label, name in enumerate(names)}


def _numbered_bases(samples: Iterable[str]) -> set[str]:
    """Return the prefixes below which files are numbered as REPA and edm2 number theirs."""
    # The substring test lets most keys skip the slower regular expression.
    matches = (NUMBERED_FILE.search(key) for key in samples if "/img" in key)
    return {match.string[: match.start()] for match in matches if match}
