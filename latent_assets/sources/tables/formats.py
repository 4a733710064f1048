"""This module gives the rows of a table that lists files, whatever its format.

A table is CSV or TSV, a list without a header, JSON Lines, Parquet, or JSON in one of the shapes of
COCO, kohya and their like. Each row comes as a dict of its cells by their headings.
"""

import csv
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from typing import IO, Any, NamedTuple

from pydantic_core import from_json

from latent_assets.errors import SourceError, first_line
from latent_assets.recipe.user_files import TooDeepError, encoding_of, parse_json
from latent_assets.sources.contract import size_problem
from latent_assets.sources.file_types import SYNSET, suffix_of
from latent_assets.sources.members import open_file_or_member
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.placeholders import START_BYTES, why_not_data
from latent_assets.sources.tables import imagenet
from latent_assets.sources.tables.fields import RecordLimitError, choose_field, with_inner_fields
from latent_assets.sources.tables.lists import (
    CAPTION_NUMBER,
    FILE_NAME,
    SECOND_CELL,
    has_media_suffix,
    read_list,
)
from latent_assets.sources.tables.text_rows import MAX_TITLE_ROWS, TableReader, long_csv_fields

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".token")

# These headings are compared by their letters alone, and an earlier one wins.
_FILE_HEADINGS = (
    *("filename", "filepath", "imagepath", "imagefile", "imagename", "imgpath", "imgname"),
    *("audiopath", "audiofile", "audiofilepath", "slicefilename", "fname", "path", "file"),
    *("image", "img", "audio", "imageid", "key", "id", "name"),
)
# These headings do not make a line of text a header, since a table of sounds may have one too.
_VIDEO_HEADINGS = ("videopath", "videofile", "videoname", "mediapath", "video", "videoid")
_BYTES_SEARCHED = 2**17
_DELIMITERS = ",;\t|"


class TableError(SourceError):
    """A table is not what its format demands."""


class Row(NamedTuple):
    place: str
    """The place names the row as the subject of a message."""
    cells: Mapping[str, Any]


class Table:
    """A table has a row for each file.

    Args:
        file: The table's bytes, which stay open.
        name: The path by which errors call the table, whose ending gives the format.
        key_column: The column of the files' names, if the recipe names it.
        is_metadata: Whether the table is Hugging Face's, in which that column is `file_name`.
        is_cut: Whether `file` has only the table's start.
    """

    def __init__(
        self,
        file: IO[bytes],
        name: str,
        key_column: str | None = None,
        is_metadata: bool = False,
        is_cut: bool = False,
    ) -> None:
        self._file = file
        self.name = name
        self.key_column = key_column
        self.is_metadata = is_metadata
        self._is_cut = is_cut

    def rows(self, on_limit: Callable[[SourceError], None]) -> Iterator[Row]:
        """Yield the rows from the top. A row that is over a limit goes to `on_limit` instead."""
        self._file.seek(0)
        start, suffix = self._file.read(START_BYTES), suffix_of(self.name)
        if problem := why_not_data(start):
            raise TableError(f"{self.name} {problem}")
        if suffix == ".parquet":
            yield from self._parquet_rows()
            return
        self._file.seek(0)
        text = io.TextIOWrapper(self._file, encoding_of(start))

        def on_long_row(problem: str) -> None:
            on_limit(RecordLimitError(f"{self.name}, {problem}"))

        reader = TableReader(text, on_long_row, strict=True)
        try:
            if suffix in (".jsonl", ".ndjson"):
                yield from self._json_lines(reader, on_limit)
            elif suffix != ".json":
                yield from self._text_rows(reader)
            elif (document := self._json_document(text)) is None:
                yield from self._json_lines(reader, on_limit)
            else:
                yield from self._numbered(_records_in(document, self.name, self.key_column))
        except UnicodeError:
            raise TableError(f"{self.name} is not UTF-8 text. Save it as UTF-8.") from None
        except csv.Error as error:
            raise TableError(f"{self._line(reader)} is not CSV ({error}).") from None
        finally:
            with suppress(ValueError):  # The caller has closed the file before the last row.
                text.detach()

    def may_have_column(self, name: str) -> bool:
        """Tell from the table's start, without parsing it, whether it can have this column."""
        self._file.seek(0)
        start = self._file.read(_BYTES_SEARCHED)
        text = start.decode(encoding_of(start), "replace").lower()
        inner_name = name.lower().rpartition(".")[2]
        return suffix_of(self.name) == ".parquet" or inner_name in text or not name.isascii()

    def file_column(self, headings: Iterable[str]) -> str | None:
        """Return the heading of the column that has the files' names."""
        headings = tuple(headings)
        found = _file_column(headings, self.key_column, self.is_metadata)
        if found or self.key_column or self.is_metadata:
            return found
        return _first_heading(headings, _VIDEO_HEADINGS)

    def file_in(self, row: Row) -> str | None:
        """Return the path that a row is about, or None if the row names none."""
        column = self.file_column(row.cells)
        return as_path(row.cells[column]) if column else None

    def _line(self, reader: TableReader) -> str:
        return f"{self.name}, line {reader.line_number},"

    def _numbered(self, records: Iterable[Any]) -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise TableError(f"entry {number} of {self.name} is not a JSON object.")
            yield Row(f"entry {number} of {self.name}", with_inner_fields(record))

    def _parquet_rows(self) -> Iterator[Row]:
        import pyarrow
        from pyarrow.parquet import ParquetFile

        try:
            table = ParquetFile(self._file)
            columns = [each.name for each in table.schema_arrow if "binary" not in str(each.type)]
            batches = table.iter_batches(1024, columns=columns, use_threads=False)
            yield from self._numbered(row for batch in batches for row in batch.to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Only real I/O errors have an errno.
                raise
            raise TableError(
                f"{self.name} is cut short or damaged ({first_line(error)})."
            ) from None

    def _json_document(self, text: IO[str]) -> Any:
        """Parse the whole file. Return None if it is JSON Lines under the ending `.json`."""
        if problem := size_problem(self._file.seek(0, os.SEEK_END)):
            raise TableError(f"cannot read {self.name}: {problem}. Save it as JSON Lines.")
        text.seek(0)
        content = text.read()
        if re.match(r"\s*\{.*\}[ \t]*\n\s*\{", content):
            return None
        try:
            return from_json(content, allow_partial=True) if self._is_cut else parse_json(content)
        except ValueError as error:
            raise TableError(f"{self.name} is not JSON ({error}). Mend it.") from None

    def _json_lines(
        self, reader: TableReader, on_limit: Callable[[SourceError], None]
    ) -> Iterator[Row]:
        for line in reader.lines():
            place = self._line(reader)
            try:
                record = parse_json(line.removeprefix("\ufeff"))
            except TooDeepError as error:
                on_limit(RecordLimitError(f"{place} cannot be read, as {error}. Flatten it."))
                continue
            except ValueError as error:
                raise TableError(f"{place} is not JSON ({error}). Mend it.") from None
            if not isinstance(record, dict):
                raise TableError(f"{place} is not a JSON object. Put one on each line.")
            yield Row(place, with_inner_fields(record))

    def _text_rows(self, reader: TableReader) -> Iterator[Row]:
        with long_csv_fields():
            table = reader.find_header(_DELIMITERS, lambda row: FILE_NAME in row)
            table = table or reader.find_header(_DELIMITERS, self._is_header, self._is_data)
        if table:
            yield from self._rows_below(reader, *table)
        elif not self.is_metadata:
            yield from self._list_rows(reader)

    def _is_header(self, row: list[str]) -> bool:
        return len(row) > 1 and bool(_file_column(tuple(row), self.key_column, self.is_metadata))

    def _is_data(self, row: list[str]) -> bool:
        return not self.is_metadata and any(map(has_media_suffix, row))

    def _rows_below(
        self, reader: TableReader, header: list[str], rows: Iterator[list[str]], delimiter: str
    ) -> Iterator[Row]:
        if repeated := [column for column in header if column and header.count(column) > 1]:
            raise TableError(f"{self.name} has two columns called {repeated[0]}.")
        width = max(number for number, column in enumerate(header, 1) if column)
        while True:
            # The limit is held only for one row, since the caller may stop at any row.
            with long_csv_fields():
                if (row := next(rows, None)) is None:
                    return
            if any(row[width:]):
                raise TableError(
                    f"{self._line(reader)} has a cell without a heading. Put quotes around a "
                    f"caption that holds {delimiter!r}."
                )
            if len(row) < width:
                raise TableError(
                    f"{self._line(reader)} has fewer cells than the header. Give it all {width}, "
                    f"and put quotes around a caption that holds {delimiter!r} or a line break."
                )
            if row != header:  # Tables that were joined with `cat` repeat their header.
                yield Row(self._line(reader), dict(zip(header, row, strict=False)))

    def _list_rows(self, reader: TableReader) -> Iterator[Row]:
        """Yield the rows of a table that lists files under an unknown heading, or under none."""
        top = [line.strip() for line in islice(reader.lines(), MAX_TITLE_ROWS + 2)]
        if top and SYNSET.fullmatch(top[0]) and "val" in posixpath.basename(self.name):
            for number, line in enumerate(reader.lines(), 1):
                cells = {FILE_NAME: imagenet.validation_image(number), SECOND_CELL: line.strip()}
                yield Row(self._line(reader), cells)
            return
        if listed := read_list(reader, top):
            yield from self._rows_below(reader, *listed)


class _DevelopmentKit(Table):
    """ImageNet's development kit is a table of two files."""

    def __init__(self, path: SourcePath) -> None:
        super().__init__(io.BytesIO(), str(path))
        self._synsets = imagenet.read_development_kit(path)

    def rows(self, on_limit: Callable[[SourceError], None]) -> Iterator[Row]:
        return self._numbered({FILE_NAME: k, SECOND_CELL: v} for k, v in self._synsets.items())


@contextmanager
def open_table(
    path: SourcePath, key_column: str | None = None, is_metadata: bool = False
) -> Iterator[Table]:
    """Open a table, whose path may lead into an archive."""
    if imagenet.is_development_kit(path.parts[-1]):
        yield _DevelopmentKit(path)
        return
    with open_file_or_member(path) as file:
        yield Table(file, str(path), key_column, is_metadata)


def as_path(cell: object) -> str | None:
    """Return the path in a cell, with plain slashes, or None if the cell can hold none."""
    if not isinstance(cell, str | int) or not (text := str(cell).strip()):
        return None
    return posixpath.normpath(CAPTION_NUMBER.sub("", text).replace("\\", "/"))


@lru_cache(64)
def _file_column(headings: tuple[str, ...], named: str | None, is_metadata: bool) -> str | None:
    for usual in [named] if named else [FILE_NAME, "file name"]:
        if found := choose_field(headings, None, [usual], "a table"):
            return found
    if is_metadata:
        return None
    if named:  # The formats without headings give this one, whatever the recipe names.
        return FILE_NAME if FILE_NAME in headings else None
    return _first_heading(headings, _FILE_HEADINGS)


def _first_heading(headings: Iterable[str], usual: Iterable[str]) -> str | None:
    by_letters = {re.sub("[^a-z]", "", heading.lower()): heading for heading in headings}
    return next((by_letters[letters] for letters in usual if letters in by_letters), None)


def _records_in(document: Any, name: str, key_column: str | None) -> Iterable[Any]:
    """Return the records of a JSON document, which lists them or has them by the files' names."""
    if isinstance(document, list):
        return (_as_record(*each) if _is_pair(each) else each for each in document)
    if not isinstance(document, dict):
        raise TableError(f"{name} must hold an object or a list.")
    if all(_is_list_of_records(document.get(key)) for key in ("images", "annotations")):
        return _coco_records(document, name)
    for value in filter(_is_list_of_records, document.values()):
        if _file_column(tuple(value[0]), key_column, False) not in (None, "id", "name"):
            return list(value)
    if isinstance(document.get(key_column or FILE_NAME), str):  # JSON Lines may have one line.
        return [document]
    return (_as_record(file, value) for file, value in document.items())


def _as_record(file: str, value: Any) -> dict[str, Any]:
    return (value if isinstance(value, dict) else {SECOND_CELL: value}) | {FILE_NAME: file}


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _coco_records(document: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """Yield COCO's annotations, each with the name of its image's file and of its category."""
    try:
        files = {image["id"]: image[FILE_NAME] for image in document["images"]}
        categories = {each["id"]: each.get("name") for each in document.get("categories") or ()}
        for annotation in document["annotations"]:
            record = annotation | {FILE_NAME: files[annotation["image_id"]]}
            if category := categories.get(annotation.get("category_id")):
                record["category"] = category
            yield record
    except (KeyError, TypeError) as error:
        raise TableError(
            f"{name} is not in COCO's format, in which each annotation has the image_id of an "
            f"image with a file_name ({type(error).__name__}: {error})."
        ) from None
