"""This module reads the rows of a Parquet file, which `sources.rows` turns into samples."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, repeat
from typing import IO

from latent_assets.errors import get_logger
from latent_assets.sources.contract import BrokenArchiveError
from latent_assets.sources.members import open_archive
from latent_assets.sources.parquet.encodings import CannotStreamError
from latent_assets.sources.parquet.pages import Value, stream_column
from latent_assets.sources.paths import SourcePath, join_key, open_seekable
from latent_assets.sources.rows import (
    ROWS_AT_ONCE,
    Row,
    RowFiles,
    RowReader,
    arrows_faults_ignored,
    holds_bytes,
    marked_classes,
    plain_columns,
)
from latent_assets.sources.streams import NoTemporaryFileError

logger = get_logger(__name__)

_MAGIC = b"PAR1"
_BUFFER_BYTES = 8 * 2**20
_MAX_CHUNK_FOR_ARROW = 16 * 2**20


class ParquetFiles(RowFiles):
    def _open_rows(self, archive: str, file: IO[bytes]) -> RowReader:
        return _ParquetReader(join_key(self._root, archive), file, self._options.takes_videos)


class _ParquetReader:
    """This reader gives the rows of a Parquet file, in memory that does not grow with the file."""

    def __init__(self, path: SourcePath, file: IO[bytes], has_videos: bool = False) -> None:
        from pyarrow.parquet import ParquetFile

        self._path, self._file, self._has_videos = path, file, has_videos
        # With a buffer, Arrow reads a page at a time, and not a whole row group.
        self._table = ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.schema = self._table.schema_arrow
        self.row_count: int = self._table.metadata.num_rows
        self.row_share = 1 / max(self.row_count, 1)
        self.class_names = marked_classes(self.schema)

    def rows(self, files: Sequence[str], others: Sequence[str]) -> Iterator[Row]:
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
                for row in islice(self._through_arrow(group, [*files, *others]), done, None):
                    yield row
                    done += 1
            # Arrow stops without an error where a column's pages end early.
            if done != (stated := self._table.metadata.row_group(group).num_rows):
                raise BrokenArchiveError(
                    f"row group {group} states {stated:,} rows, but holds {done:,}"
                )

    def first_rows(self) -> list[Row]:
        columns = plain_columns(self.schema)
        with arrows_faults_ignored():
            return (
                list(islice(self._through_arrow(0, columns), ROWS_AT_ONCE))
                if columns and self.row_count
                else []
            )
        return []

    def _through_arrow(self, group: int, columns: Sequence[str]) -> Iterator[Row]:
        distinct = list(dict.fromkeys(columns))
        for batch in self._table.iter_batches(ROWS_AT_ONCE, [group], distinct, use_threads=False):
            for number in range(len(batch)):
                yield from batch.slice(number, 1).to_pylist()

    def _streamed(self, group: int, files: Sequence[str], others: Sequence[str]) -> Iterator[Row]:
        """Yield the rows with the large files from our own page reader, and the rest from Arrow."""
        leaves, metadata = list(self._table.schema), self._table.metadata.row_group(group)
        paths, small = [leaf.path for leaf in leaves], list(others)
        streams: dict[str, Iterator[Value]] = {}
        structs = set()
        with ExitStack() as stack:
            for column in dict.fromkeys(files):
                found = [n for n, path in enumerate(paths) if path in (column, f"{column}.bytes")]
                if len(found) != 1 or column in others:
                    raise CannotStreamError("the column of files is ambiguous")
                leaf, chunk = leaves[found[0]], metadata.column(found[0])
                if chunk.total_uncompressed_size <= _MAX_CHUNK_FOR_ARROW:
                    small.append(column)
                    continue
                if chunk.num_values != metadata.num_rows:
                    raise CannotStreamError("the column has another length than its row group")
                if leaf.path != column:
                    structs.add(column)
                    small += {f"{column}.path"}.intersection(paths)
                # Taking turns in one remote file would discard what each column has read ahead.
                file = stack.enter_context(open_seekable(self._path)) if streams else self._file
                level = leaf.max_definition_level
                streams[column] = stream_column(file, chunk, level, self._has_videos)
            if not streams:
                raise CannotStreamError("the columns are small, and Arrow is faster")
            rows = self._through_arrow(group, small) if small else repeat({})
            try:
                for values in zip(*streams.values(), strict=False):
                    if (rest := next(rows, None)) is None:
                        raise CannotStreamError("another column ends early")
                    row = dict(rest)
                    for column, data in zip(streams, values, strict=True):
                        is_struct = column in structs
                        row[column] = (
                            {**(row.get(column) or {}), "bytes": data} if is_struct else data
                        )
                    yield row
            except NoTemporaryFileError as error:
                logger.warning("Whole Parquet pages are held in memory, since the run %s", error)
                raise CannotStreamError("there is no room for a temporary file") from error


def has_footer(file: IO[bytes]) -> bool:
    """Tell whether a Parquet file has been written to its end."""
    file.seek(max(file.seek(0, os.SEEK_END) - len(_MAGIC), 0))
    return file.tell() > 0 and file.read() == _MAGIC


def count_rows_with_files(path: SourcePath) -> int:
    """Count a Parquet file's rows. Return 0 if it is damaged or has no column of files."""
    import pyarrow

    with open_archive(path) as file:
        try:
            reader = _ParquetReader(path, file)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            return 0
    return reader.row_count if any(holds_bytes(field.type) for field in reader.schema) else 0
