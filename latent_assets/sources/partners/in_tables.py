"""This module finds each loose sample's partner by the path in a cell of the sample's row."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

from latent_assets.errors import SourceError, abridge
from latent_assets.sources import paths
from latent_assets.sources.partners.files import PartnerFiles
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.tables.columns import TableColumn, required_file, rows_by_key
from latent_assets.sources.tables.fields import choose_field
from latent_assets.sources.tables.formats import Row, Table, as_path, open_table
from latent_assets.sources.tables.lists import FILE_NAME

_NUMBER = re.compile(r"_\d+$")
_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")
_URL = re.compile(r"\s*[a-z][a-z0-9]+://", re.I)


class TablePlace(NamedTuple):
    """A table with a `key` is about the files of its folder. Any other table may lie anywhere."""

    path: SourcePath
    key: str | None
    is_metadata: bool


class _Entry(NamedTuple):
    """An entry has what one row says: the sample's path, and the partner's cell."""

    table: TablePlace
    file: str
    cell: object


def column_spelling(heading: str) -> str:
    """Return the form in which two headings of one column of partners are equal.

    musubi takes `control_path`, `control_path_0` and `control_path_0000` for the same, and Hugging
    Face calls the column `mask_file_name` just `mask` once it is loaded.
    """
    plain = heading.strip().lower().replace(" ", "_").removesuffix("_file_name")
    return re.sub(r"_0+(?=\d+$)", "_", plain).removesuffix("_0")


def pair_by_column(
    root: SourcePath,
    keys: Collection[str],
    tables: Sequence[TablePlace],
    column: str,
    key_column: str | None,
) -> tuple[PartnerFiles, set[str]]:
    """Return the samples' partners, and the keys of the samples that have a row."""
    entries: dict[str, _Entry] = {}
    headings: dict[str, None] = {}
    finder, spare = _FileFinder(root), []
    for place in tables:
        with open_table(place.path, key_column, place.is_metadata) as table:
            listed = _read_entries(place, table, column, headings)
        of_samples = _entries_by_key(root, keys, place, listed)
        spare += _spare_partners(finder, listed, of_samples, column)
        entries |= of_samples
    names = abridge([str(place.path) for place in tables], 2)
    if not headings:
        raise SourceError(
            f"{names} names no {column}, as it is empty or lacks the heading "
            f"{key_column or FILE_NAME}. Fill it, or name the samples' column in `columns.key`."
        )
    if column_spelling(column) not in map(column_spelling, headings):
        raise SourceError(f"{names} has no column {column}, but {abridge(headings, 20)}.")
    if not entries:
        raise SourceError(
            f"{names} lists none of the samples, such as {min(keys)}. Check the table and "
            "`columns.key`."
        )
    by_key = {}
    problems = {key: f"it has no row in {names}" for key in keys if key not in entries}
    for key, entry in entries.items():
        if problem := _cell_problem(entry, column):
            problems[key] = problem
        elif path := finder.find(key, entry):
            by_key[key] = path
        else:
            problems[key] = f"{entry.table.path} names {entry.cell}, but there is no such file"
    if not by_key:
        key = min(entries)
        raise SourceError(
            f"no sample has a file in the column {column}. For {key}, {problems[key]}."
        )
    is_key_column = column_spelling(column) == column_spelling(table.file_column(headings) or "")
    if not is_key_column and all(entry.cell == entry.file for entry in entries.values()):
        raise SourceError(
            f"the column {column} of {names} names each sample's own file. If the partners have "
            "those names in another folder, give that `folder` in the place of the `column`."
        )
    stem = _NUMBER.sub("", column_spelling(column))
    further = [each for each in headings if _NUMBER.sub("", column_spelling(each)) == stem]
    origin = f"the column {column} of {names}"
    return PartnerFiles(finder.top, by_key, problems, origin, further, spare), set(entries)


def _read_entries(
    place: TablePlace, table: Table, column: str, headings: dict[str, None]
) -> dict[str, _Entry]:
    """Return the entries by the paths that the table gives, and add to `headings`."""
    entries: dict[str, _Entry] = {}
    for row in table.rows(_refuse_row):
        headings |= dict.fromkeys(row.cells)
        cell = _cell_in(row, column)
        file = required_file(table, row, f"path as {column}") if cell else table.file_in(row)
        if not file:
            continue
        # A sample with several captions may have a row for each, not all of which name its partner.
        earlier = entries[file].cell if file in entries else None
        if earlier and cell and earlier != cell:
            raise SourceError(f"{table.name} gives {file} two files as {column}. Keep one.")
        entries[file] = _Entry(place, file, cell or earlier)
    return entries


def _cell_in(row: Row, column: str) -> object:
    alike = [each for each in row.cells if column_spelling(each) == column_spelling(column)]
    exact = choose_field(alike, column, (), row.place)
    cells = (row.cells[heading] for heading in [exact, *alike] if heading)
    cell = next((each for each in cells if each and each == each), None)  # pandas writes NaN.
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _entries_by_key(
    root: SourcePath, keys: Collection[str], place: TablePlace, listed: dict[str, _Entry]
) -> dict[str, _Entry]:
    if place.key:
        beside = paths.keys_beside(root, place.key, listed)
        return rows_by_key(keys, dict(zip(beside, listed.values(), strict=True)))
    files = TableColumn.of(
        str(place.path), {file: file for file in listed}, paths.root_prefix(root)
    )
    return {key: listed[file] for key, file in files.by_key(keys).items()}


def _spare_partners(
    finder: "_FileFinder", listed: dict[str, _Entry], of_samples: dict[str, _Entry], column: str
) -> list[str]:
    """Return the places of the partners in a table's rows whose samples are left out or gone."""
    if not of_samples:
        return []
    used = {entry.file for entry in of_samples.values()}
    unused = (entry for file, entry in listed.items() if file not in used)
    cells = (entry.cell for entry in unused if not _cell_problem(entry, column))
    # A row that has a sample shows where the table's paths start.
    key, entry = next(iter(of_samples.items()))
    return [path for cell in cells for path in finder.candidates(key, entry._replace(cell=cell))]


def _cell_problem(entry: _Entry, column: str) -> str | None:
    row = f"its row in {entry.table.path}"
    if entry.cell is None:
        return f"{row} has no {column}"
    if not isinstance(entry.cell, str) or _URL.match(entry.cell):
        return f"{row} has {entry.cell!r:.80} as {column}, where one file's path is expected"
    return None


class _FileFinder:
    """This finder looks for files on the source's disk or in its bucket, by paths from the top."""

    def __init__(self, root: SourcePath) -> None:
        self.top = [root, *root.parents][-1]
        self._root_prefix = paths.root_prefix(root)
        self._files_in = cache(self._list_files)

    def find(self, key: str, entry: _Entry) -> str | None:
        return next(filter(self._exists, self.candidates(key, entry)), None)

    def candidates(self, key: str, entry: _Entry) -> Iterator[str]:
        """Yield the places that a row may mean, the likeliest first."""
        partner, table = as_path(entry.cell) or "", entry.table.path
        places = []
        # The row's paths may start at any folder, or be those of another machine, so the way from
        # the sample to its partner is surer than either path.
        if bool(_ABSOLUTE_PATH.match(partner)) == bool(_ABSOLUTE_PATH.match(entry.file)):
            start = posixpath.join(self._root_prefix, posixpath.dirname(entry.file))
            way = posixpath.relpath(posixpath.join(self._root_prefix, partner), start)
            places.append(posixpath.join(posixpath.dirname(self._root_prefix + key), way))
        if table.parts[0] == self.top.parts[0]:
            places.append(posixpath.join(paths.root_prefix(table.parent), partner))
        yield from (posixpath.normpath(place).lstrip("/") for place in places)

    def _exists(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if name in self._files_in(folder):
            return True
        # A disk may ignore the case or the Unicode form of names.
        file = paths.join_key(self.top, path)
        return isinstance(file, Path) and posixpath.isfile(file)

    def _list_files(self, folder: str) -> set[str]:
        path = paths.join_key(self.top, folder)
        if "\0" in folder or not paths.is_listable(path):
            return set()
        return {name for name, is_folder, _ in paths.folder_entries(path) if not is_folder}


def _refuse_row(error: SourceError) -> NoReturn:
    raise error
