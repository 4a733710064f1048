"""This module reads a table that has no heading we know, such as Caffe's `val.txt`.

The files' column shows by its cells, and is called `file_name`. Without a header, the other columns
are called "2", "3" and so on.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile

from latent_assets.sources.file_types import AUDIO, IMAGES, VIDEOS
from latent_assets.sources.tables.text_rows import CsvTable, TableReader

FILE_NAME = "file_name"
SECOND_CELL = "2"
CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr8k writes `a.jpg#0`.

_DELIMITERS = "\t|,; "


def read_list(reader: TableReader, top: Sequence[str]) -> CsvTable | None:
    """Return the table whose first lines are `top`, or None if those lines list no file."""
    tests = (has_media_suffix, VIDEOS.includes, _is_numbered_name)
    found = next(filter(None, (_first_file(top, is_file) for is_file in tests)), None)
    if not found:
        return None
    line, delimiter, column = found
    first = _split_line(top[line], delimiter)
    header = list(map(str, range(2, len(first) + 1)))
    above = _split_line(top[line - 1], delimiter) if line else []
    if delimiter != " " and len(above) == len(first):
        others = above[:column] + above[column + 1 :]
        if all(others) and len(set(others)) == len(others):
            header = others
    header.insert(column, FILE_NAME)
    rows: Iterator[list[str]]
    if delimiter in ",;":
        rows = reader.csv_rows(delimiter)
    else:
        rows = filter(any, (_split_line(text, delimiter) for text in reader.lines()))
    return CsvTable(header, dropwhile(lambda row: first[column] not in row, rows), delimiter)


def has_media_suffix(cell: str) -> bool:
    name = CAPTION_NUMBER.sub("", cell)
    return IMAGES.includes(name) or AUDIO.includes(name)


def _is_numbered_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[\w./\\-]*", cell) and re.search(r"\d", cell))


def _first_file(
    lines: Sequence[str], is_file: Callable[[str], bool]
) -> tuple[int, str, int] | None:
    """Return the line, the delimiter and the column of the first cell that is a file's name."""
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _split_line(line, delimiter)
            # Between spaces, anything but the first cell may be a word of a title.
            columns = range(1 if delimiter == " " else len(cells)) if len(cells) > 1 else ()
            for column in columns:
                if is_file(cells[column]):
                    return number, delimiter, column
    return None


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split a line of a list. A quote is part of the text, unless a pair encloses a whole cell."""
    if delimiter in ",;":
        with suppress(csv.Error):
            return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    cells = line.split(None, 1) if delimiter == " " else line.split(delimiter)
    quoted = [(cell.strip(), re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())) for cell in cells]
    return [inside[1].replace('""', '"') if inside else cell for cell, inside in quoted]
