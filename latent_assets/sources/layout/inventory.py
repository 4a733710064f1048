"""This module defines the evidence on which the rules about a layout work.

An inventory has the names of samples, some of the other files, and the first rows of the tables
among those. The rules look at a bounded number of each, however large the source is.
"""

import io
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import IO, Any, Literal, NamedTuple

from latent_assets.errors import LatentAssetsError
from latent_assets.recipe.user_files import encoding_of, parse_json
from latent_assets.sources import members
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import BrokenArchiveError
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import METADATA_TABLES, OtherFiles, suffix_of, words_of
from latent_assets.sources.labels.parsing import DATASET_JSON
from latent_assets.sources.paths import PeekLimitError, join_relative
from latent_assets.sources.selection import OutsideTheSplit
from latent_assets.sources.tables import imagenet
from latent_assets.sources.tables.fields import with_inner_fields
from latent_assets.sources.tables.formats import TABLE_SUFFIXES, Table

START_BYTES = 2**17
"""The rules see this many bytes from the start of a file."""
FILES_OPENED = 6
"""A rule looks into this many files of each kind."""
ROWS_READ = 2000

_KEYS_SAMPLED = 500
_TABLE_WORDS = {
    *("caption", "captions", "label", "labels", "annotation", "annotations", "solution", "meta"),
    *("metadata", "prompt", "prompts", "class", "classes", "train", "val", "token", "filelist"),
}


class Records(NamedTuple):
    """Records are the first rows of something whose columns may hold labels or captions.

    Attributes:
        kind: Whether the rows are the samples' own as in Parquet, the JSON files beside samples, a
            table such as `metadata.csv`, or any other table.
        name: The key or the path by which a message calls the rows' file.
        rows: The cells of each row, by column.
        table: The table, whose name is its whole path, for the last two kinds.
        class_columns: The columns that Hugging Face's metadata marks as classes.
    """

    kind: Literal["parquet", "sidecars", "metadata", "table"]
    name: str
    rows: Sequence[Mapping[str, Any]]
    table: Table | None = None
    class_columns: Sequence[str] = ()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows[:100] for column in row))

    def values(self, column: str) -> list[Any]:
        cells = (row.get(column) for row in self.rows[:100])
        return [cell for cell in cells if cell not in (None, "", [])]


@dataclass
class Inventory:
    """An inventory lists the loose files of a source, or what one shard holds.

    Attributes:
        context: The context with which the files are read.
        folders: The samples' names in sorted order, by the prefix of their keys.
        archive: The key of the archive or the Parquet file, if the samples lie in one.
        others: The files that are not samples.
        sidecars: Some of the files that are read as captions.
        unpaired: The caption files that belong to no sample.
        read_start: A function that returns a file's first bytes, or none if it cannot.
        label_origin: Where the samples' labels come from, if they have any.
        caption_origin: Where the samples' captions come from, if they have any.
        is_whole: Whether the inventory has every file, and not only an archive's start.
        own_rows: The first rows of a Parquet file.
        outer_tables: A function that returns the tables outside the samples' archive or folder.
        noted: The doubts that came up while the files were listed or read, by rule.
        archives: The keys of a source's archives and Parquet files.
        opened: The inventories of those archives that were looked into.
        named_splits: The splits that the recipe's `source` names.
        outside_the_split: What the recipe's `split` has left out.
        may_lack_classes: Whether the classes of the other splits are unknown.
        sizes: The size of each sample that a look into an archive has met, by its key.
        look_into: A function that returns the inventory of the start of any of the `archives`.
        is_read: Whether the samples have been read, so that a look at every name costs little.
    """

    context: SourceContext
    folders: Mapping[str, Sequence[str]]
    archive: str | None = None
    others: OtherFiles = field(default_factory=OtherFiles)
    sidecars: Sequence[str] = ()
    unpaired: Sequence[str] = ()
    read_start: Callable[[str], bytes] = lambda _: b""
    label_origin: str | None = None
    caption_origin: str | None = None
    is_whole: bool = True
    own_rows: Records | None = None
    outer_tables: Callable[[], Sequence[Records]] = tuple
    noted: dict[str, Doubt] = field(default_factory=dict)
    archives: Sequence[str] = ()
    opened: Sequence["Inventory"] = ()
    named_splits: Collection[str] = ()
    outside_the_split: OutsideTheSplit = field(default_factory=OutsideTheSplit)
    may_lack_classes: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)
    look_into: Callable[[str], "Inventory | None"] = lambda _: None
    is_read: bool = False

    @cached_property
    def count(self) -> int:
        return sum(map(len, self.folders.values()))

    @cached_property
    def some_keys(self) -> list[str]:
        """Return samples from all over the inventory, which are all of them if it is small."""
        # An odd step keeps a pair of files, such as an image and its mask, from hiding one half.
        step, skipped = self.count // _KEYS_SAMPLED | 1, 0
        keys: list[str] = []
        for prefix, names in self.folders.items():
            keys += [prefix + name for name in names[skipped::step]]
            skipped = (skipped - len(names)) % step
        return keys

    def affordable_keys(self) -> Iterable[str]:
        """Return every key if the samples have been read, and else `some_keys`."""
        if not self.is_read:
            return self.some_keys
        return (prefix + name for prefix, names in self.folders.items() for name in names)

    def names_with_stem(self, prefix: str, stem: str) -> list[str]:
        """Return the samples in a folder that have this name apart from their extension."""
        found = islice(self.names_starting_with(prefix, f"{stem}."), 16)
        return [name for name in found if name.rpartition(".")[0] == stem]

    def names_starting_with(self, prefix: str, start: str) -> Iterator[str]:
        names = self.folders.get(prefix, ())
        for position in range(bisect_left(names, start), len(names)):
            if not names[position].startswith(start):
                return
            yield names[position]

    def is_sample(self, key: str) -> bool:
        prefix, name = split_key(key)
        return next(self.names_starting_with(prefix, name), None) == name

    def ending_beside_a_sample(self, file: str) -> str | None:
        """Return what follows a sample's name in the name of a file beside it, such as `en.txt`."""
        prefix, name = split_key(file)
        stem = name
        while stem := stem.rpartition(".")[0]:
            if self.is_sample(prefix + stem) or self.names_with_stem(prefix, stem):
                return name[len(stem) + 1 :]
        return None

    @cached_property
    def beside_samples(self) -> dict[str, list[str]]:
        """Return some of the files that lie beside a sample of their name, by their ending."""
        found = defaultdict(list)
        for file in spread([*self.sidecars, *self.others.examples], _KEYS_SAMPLED):
            if ending := self.ending_beside_a_sample(file):
                found[ending.lower()].append(file)
        return dict(found)

    def text_in(self, file: str) -> str:
        """Return the start of a file as text, or nothing if the file is not text."""
        data = self.read_start(file)
        text = data.decode(encoding_of(data), "replace")
        return "" if "\0" in text or text.count("\ufffd") > len(text) / 10 else text.strip()

    @cached_property
    def own_records(self) -> list[Records]:
        """Return the records that belong to the samples by their place."""
        found = [self.own_rows] if self.own_rows else []
        files, rows = self.beside_samples.get("json", [])[:FILES_OPENED], []
        for file in files:
            with suppress(ValueError):
                rows.append(parse_json(self.read_start(file)))
        if rows := [with_inner_fields(row) for row in rows if isinstance(row, dict)]:
            found.append(Records("sidecars", files[0], rows))
        return found + [each for each in self._tables if each.kind == "metadata"]

    def all_records(self) -> Iterator[Records]:
        """Yield the samples' own records, and then the other tables, which may list other files."""
        yield from self.own_records
        yield from (each for each in self._tables if each.kind == "table")
        yield from self.outer_tables()

    def tables_for_archives(self) -> list[Records]:
        """Return the tables of a source, all of which its archives read only if they are named."""
        return [each._replace(kind="table") for each in [*self._tables, *self.outer_tables()]]

    @cached_property
    def _tables(self) -> list[Records]:
        files = [*self.others.examples, *self.unpaired[:_KEYS_SAMPLED]]
        files = [file for file in files if file.lower().endswith(TABLE_SUFFIXES)]
        ordered = sorted(dict.fromkeys(files), key=_table_priority)
        tables = (file for file in ordered if not self.ending_beside_a_sample(file))
        found = []
        for file in islice((t for t in tables if not t.endswith(DATASET_JSON)), FILES_OPENED):
            path = str(join_relative(self.context.root, file))
            found += first_rows(self.read_start(file), file, path, self.context)
        return found


def first_rows(
    start: bytes | IO[bytes], name: str, path: str, context: SourceContext
) -> list[Records]:
    """Return the records in the start of a table, or in a Parquet file. Return none on a fault."""
    is_cut = isinstance(start, bytes) and len(start) >= START_BYTES
    if isinstance(start, bytes):
        text = start.decode(encoding_of(start), "replace")
        if is_cut and suffix_of(name) != ".json":
            text = text.rpartition("\n")[0]
        start = io.BytesIO(start if suffix_of(name) == ".parquet" else text.encode())
    is_metadata = posixpath.basename(name).lower() in METADATA_TABLES
    # A `metadata.csv` without Hugging Face's column of files, as LJSpeech's is, is any other table.
    for is_usual in (True, False) if is_metadata else (False,):
        table = Table(start, path, context.rules.columns.key, is_usual, is_cut)
        rows: list[Mapping[str, Any]] = []
        with looking():
            rows += (row.cells for row in islice(table.rows(lambda _: None), ROWS_READ))
        with looking():
            if rows and (not is_usual or table.file_column(rows[0])):
                return [Records("metadata" if is_usual else "table", name, rows, table)]
    return []


@contextmanager
def looking() -> Iterator[None]:
    """End a look into a file at its first fault. The run reports that when it reads the file."""
    with suppress(LatentAssetsError, OSError, BrokenArchiveError, PeekLimitError):
        yield


def has_a_tables_name(name: str) -> bool:
    return not _TABLE_WORDS.isdisjoint(words_of(name))


def may_hold_tables(name: str) -> bool:
    """Tell whether a name is that of ImageNet's development kit, or of an archive of notes."""
    is_of_notes = any(
        word in name.lower() for word in ("annotation", "caption", "filelist", "label")
    )
    return imagenet.is_development_kit(name) or bool(is_of_notes and members.reader_of(name))


def by_folder(keys: Iterable[str]) -> dict[str, list[str]]:
    """Return the keys' names in sorted order, by their prefix."""
    folders = defaultdict(list)
    for prefix, name in map(split_key, keys):
        folders[prefix].append(name)
    return {prefix: sorted(folders[prefix]) for prefix in sorted(folders)}


def split_key(key: str) -> tuple[str, str]:
    """Return a key's prefix, which is empty or ends in a slash, and its name."""
    start = key.rfind("/") + 1
    return key[:start], key[start:]


def folders_down_to(prefix: str) -> Iterator[str]:
    """Yield the prefixes of a folder and of those above it: `a/` and `a/b/` for `a/b/`."""
    return (prefix[: slash.end()] for slash in re.finditer("/", prefix))


def spread(names: Sequence[str], count: int) -> Sequence[str]:
    """Return up to `count` names from all over a list."""
    return names[:: -(-len(names) // count) or 1]


def _table_priority(file: str) -> tuple[bool, bool, int]:
    name = posixpath.basename(file)
    return name.lower() not in METADATA_TABLES, not has_a_tables_name(name), file.count("/")
