"""This module turns the rows of a Parquet file, in Hugging Face's layout, into samples."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import IO, Any, NamedTuple

from latent_assets.errors import SourceError, UnreadableError, abridge, get_logger
from latent_assets.sources import contract
from latent_assets.sources.archives import ArchiveFiles
from latent_assets.sources.captions import parsing
from latent_assets.sources.captions.parsing import CAPTION_FIELDS, choose_field
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import NO_LABEL, BrokenArchiveError, Sample
from latent_assets.sources.labels import parse_label
from latent_assets.sources.parquet.encodings import CannotStreamError
from latent_assets.sources.parquet.pages import stream_column
from latent_assets.sources.stamps import stamp_sample
from latent_assets.sources.streams import NoTemporaryFileError
from latent_assets.strictness import warn_or_refuse

logger = get_logger(__name__)

Row = dict[str, Any]

_MAGIC = b"PAR1"
_ROWS_AT_ONCE = 16
_BUFFER_BYTES = 8 * 2**20
_MAX_CHUNK_FOR_ARROW = 16 * 2**20


class _ColumnNames(NamedTuple):
    image: str
    caption: str | None
    label: str | None
    key: str | None


class ParquetFiles(ArchiveFiles):
    """In this shard, each row has a sample's bytes, and perhaps its key, label and caption."""

    def __init__(self, context: SourceContext, files: Sequence[str]) -> None:
        super().__init__(context, files)
        self._labels: dict[str, int] = {}
        self._captions: dict[str, str | None] = {}
        self._caption_errors = parsing.CaptionErrorPolicy(captions_are_needed=True)

    def label(self, key: str) -> int:
        return self._labels[key]

    def caption(self, key: str) -> str | None:
        return self._captions.get(key)

    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        import pyarrow

        stamp = stamp_sample(status)
        try:
            reader = _RowReader(file)
            columns = self._choose_columns(archive, reader.schema)
            others = list(filter(None, [columns.caption, columns.label, columns.key]))
            for number, row in enumerate(reader.rows(columns.image, others)):
                key, data = self._take_row(archive, number, row, columns)
                read = partial(contract.return_or_raise, data)
                yield Sample(key, read, 1 / reader.row_count, stamp=stamp)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:  # Only real I/O errors have an errno.
                raise
            raise BrokenArchiveError(str(error).partition("\n")[0]) from error

    def _choose_columns(self, archive: str, schema: Any) -> _ColumnNames:
        named, names = self._options.columns, schema.names
        for setting, name in named.model_dump(exclude_none=True).items():
            if not choose_field(names, name, (), archive):
                raise SourceError(
                    f"columns.{setting} is {name!r}, but {archive} has {abridge(names, 20)}."
                )
        binary = [field.name for field in schema if _holds_bytes(field.type)]
        # Beside an `image` of paths, a lone column of bytes is a mask or a thumbnail.
        is_lone = len(binary) == 1 and "image" not in map(str.lower, names)
        image = choose_field(binary, named.image, binary if is_lone else ["image"], archive)
        if not image:
            found = f"files in {abridge(binary)}" if binary else "no files in it"
            raise SourceError(
                f"{archive} has {found}. "
                "Name a column of bytes in `columns.image`; one of URLs or paths will not do."
            )
        label = choose_field(names, named.label, ["label"], archive)
        is_asked_for = named.label or self._options.label_map
        if label and not is_asked_for and not _holds_integers(schema.field(label).type):
            warn_or_refuse(
                f"{label} in {archive} is not used as the label, as it holds no whole numbers. "
                "`label_map` can make it one.",
                strict=self._options.strict,
            )
            label = None
        caption = None
        if self._options.captions.are_read:
            caption = choose_field(names, named.caption, CAPTION_FIELDS, archive)
        return _ColumnNames(image, caption, label, choose_field(names, named.key, (), archive))

    def _take_row(
        self, archive: str, number: int, row: Row, columns: _ColumnNames
    ) -> tuple[str, bytes | UnreadableError]:
        """Keep the row's label and caption, and return its key and its file."""
        cell, holder = row[columns.image], f"row {number} of {archive}"
        data, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        key = f"{archive}/{row[columns.key] if columns.key else name}"
        if columns.key and (key in self._labels or row[columns.key] is None):
            raise SourceError(f"{holder} has no {columns.key} of its own. Check `columns.key`.")
        if not (columns.key or name) or key in self._labels:
            key = f"{archive}/{number:06d}"
        if key in self._labels:
            raise SourceError(f"{archive} gives two rows the key {key}. Set `columns.key`.")
        self._labels[key] = NO_LABEL
        if columns.label and row[columns.label] is not None:
            self._labels[key] = parse_label(row[columns.label], holder, self._options.label_map)
        if columns.caption:
            with self._caption_errors.applied():
                self._captions[key] = parsing.clean_caption(row[columns.caption], holder)
        if isinstance(data, UnreadableError):
            return key, data
        problem = "the row holds no file" if data is None else contract.size_problem(len(data))
        return key, UnreadableError(problem) if problem else data


class _RowReader:
    """This reader gives the rows of a Parquet file, in memory that does not grow with the file."""

    def __init__(self, file: IO[bytes]) -> None:
        from pyarrow.parquet import ParquetFile

        self._file = file
        # With a buffer, Arrow reads a page at a time, and not a whole row group.
        self._table = ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.schema = self._table.schema_arrow
        self.row_count: int = self._table.metadata.num_rows

    def rows(self, files: str, others: Sequence[str]) -> Iterator[Row]:
        """Yield each row's cells in the column of `files` and in the `others`.

        A file that is over the limit may come as an `UnreadableError` in the place of its bytes.
        """
        import pyarrow

        for group in range(self._table.num_row_groups):
            done = 0
            try:
                for row in self._streamed(group, files, others):
                    yield row
                    done += 1
            except (CannotStreamError, pyarrow.ArrowException, OSError, OverflowError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                # Fall back to Arrow, which either reads the remaining rows or reports the damage.
                for row in islice(self._through_arrow(group, [files, *others]), done, None):
                    yield row
                    done += 1
            # Arrow stops without an error where a column's pages end early.
            if done != (stated := self._table.metadata.row_group(group).num_rows):
                raise BrokenArchiveError(
                    f"row group {group} states {stated:,} rows, but holds {done:,}"
                )

    def _through_arrow(self, group: int, columns: Sequence[str]) -> Iterator[Row]:
        distinct = list(dict.fromkeys(columns))
        for batch in self._table.iter_batches(_ROWS_AT_ONCE, [group], distinct, use_threads=False):
            for number in range(len(batch)):
                yield from batch.slice(number, 1).to_pylist()

    def _streamed(self, group: int, files: str, others: Sequence[str]) -> Iterator[Row]:
        """Yield the rows with the files from our own page reader, and the rest from Arrow."""
        leaves, metadata = list(self._table.schema), self._table.metadata.row_group(group)
        paths = [leaf.path for leaf in leaves]
        found = [n for n, path in enumerate(paths) if path in (files, f"{files}.bytes")]
        if len(found) != 1 or files in others:
            raise CannotStreamError("the column of files is ambiguous")
        leaf, chunk = leaves[found[0]], metadata.column(found[0])
        if chunk.total_uncompressed_size <= _MAX_CHUNK_FOR_ARROW:
            raise CannotStreamError("the column is small, and Arrow is faster")
        if chunk.num_values != metadata.num_rows:
            raise CannotStreamError("the column has another length than its row group")
        is_struct, name = leaf.path != files, f"{files}.path"
        small = [*others, name] if is_struct and name in paths else others
        rows = self._through_arrow(group, small) if small else repeat({})
        try:
            for data in stream_column(self._file, chunk, leaf.max_definition_level):
                if (row := next(rows, None)) is None:
                    raise CannotStreamError("another column ends early")
                cell = {**(row.get(files) or {}), "bytes": data} if is_struct else data
                yield {**row, files: cell}
        except NoTemporaryFileError as error:
            logger.warning("Whole Parquet pages are held in memory, since the run %s", error)
            raise CannotStreamError("there is no room for a temporary file") from error


def has_footer(file: IO[bytes]) -> bool:
    """Tell whether a Parquet file has been written to its end."""
    file.seek(max(file.seek(0, os.SEEK_END) - len(_MAGIC), 0))
    return file.tell() > 0 and file.read() == _MAGIC


def _holds_bytes(arrow_type: Any) -> bool:
    if str(arrow_type).startswith("struct"):
        arrow_type = next((field.type for field in arrow_type if field.name == "bytes"), None)
    return bool(re.fullmatch(r"(large_)?binary(_view)?", str(arrow_type)))


def _holds_integers(arrow_type: Any) -> bool:
    return "int" in str(arrow_type).partition("<")[0]
