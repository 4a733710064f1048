"""This module reads a Parquet column of files one value at a time.

Arrow holds a whole page in memory, compressed and decompressed, whatever its buffer and batch sizes
are. By default it writes 1,024 rows to a page, which for photos or clips comes to gigabytes.
`benchmarks/parquet.py` compares the two readers.
"""

import io
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice, repeat
from typing import IO, Any, NamedTuple

from latent_assets.errors import UnreadableError
from latent_assets.sources.contract import size_problem
from latent_assets.sources.parquet.encodings import (
    CannotStreamError,
    read_exactly,
    read_integer,
    read_runs,
    read_struct,
    unpack_snappy,
)
from latent_assets.sources.streams import CHUNK_BYTES, chunks_of, spooled, stream_of
from latent_assets.sources.videos import Content, hold_video

Value = Content | None
_ValueReader = Callable[[IO[bytes]], Content]

# The numbers in this module are those of the format's definition, parquet.thrift.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_LENGTH_BYTES = 4
_MAX_LEVEL_BYTES = 2**24


class _PageHeader(NamedTuple):
    kind: int
    packed_size: int
    checksum: int | None
    values: int
    encoding: int
    level_bytes: int | None = 0
    """A page of version 2 starts with this many bytes of levels. In version 1 it is None."""
    is_packed: bool = True


def stream_column(
    file: IO[bytes], chunk: Any, defined_level: int, has_videos: bool = False
) -> Iterator[Value]:
    """Yield each row's bytes, or None for a null. The caller may seek in `file` between rows.

    `chunk` is Arrow's metadata of the column chunk, and `defined_level` is the column's highest
    definition level, which marks the rows that have a value. With `has_videos`, a large value
    comes as a temporary file.
    """
    read_value = _read_video if has_videos else _read_value
    position = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
    remaining, dictionary = chunk.num_values, None
    with ExitStack() as kept:
        while remaining > 0:
            file.seek(position)
            header = _read_header(file)
            start = file.tell()
            position = start + header.packed_size
            with _checked(_read_range(file, start, position), header.checksum) as page:
                if header.kind == _DICTIONARY_PAGE:
                    entries = kept.enter_context(spooled(_unpack(page, chunk.compression)))
                    dictionary = _Dictionary(entries, header.values, read_value)
                    continue
                if header.values > remaining:
                    raise CannotStreamError("a page has more rows than its row group")
                yield from _read_rows(
                    page, header, chunk.compression, defined_level, dictionary, read_value
                )
                remaining -= header.values


def _read_header(file: IO[bytes]) -> _PageHeader:
    fields = read_struct(file)
    try:
        kind, packed_size = fields[1], fields[3]
        common = kind, packed_size, fields.get(4)
        if packed_size < 0:
            raise CannotStreamError("a page has a negative size")
        if kind == _DICTIONARY_PAGE and fields[7][2] in (_PLAIN, _PLAIN_DICTIONARY):
            return _PageHeader(*common, values=fields[7][1], encoding=_PLAIN)
        if kind == _DATA_PAGE and fields[5][3] == _RLE and fields[5][1] >= 0:
            page = fields[5]
            return _PageHeader(*common, values=page[1], encoding=page[2], level_bytes=None)
        if kind == _DATA_PAGE_V2 and fields[8][6] == 0 and fields[8][1] >= 0:
            page = fields[8]
            return _PageHeader(*common, page[1], page[4], page[5], is_packed=page.get(7, True))
    except (KeyError, TypeError) as error:
        raise CannotStreamError("a page's header lacks a field") from error
    raise CannotStreamError("a page is of an unusual kind")


def _read_range(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    for position in range(start, end, CHUNK_BYTES):
        file.seek(position)
        yield read_exactly(file, min(CHUNK_BYTES, end - position))


@contextmanager
def _checked(chunks: Iterator[bytes], checksum: int | None) -> Iterator[IO[bytes]]:
    """Open a page. If it has a checksum, verify it before any row is yielded."""
    if checksum is None:
        yield stream_of(chunks)
        return
    with spooled(chunks) as page:
        found = 0
        for chunk in chunks_of(page):
            found = zlib.crc32(chunk, found)
        if found != checksum % 2**32:
            raise CannotStreamError("a page has another checksum than it states")
        page.seek(0)
        yield page


def _unpack(page: IO[bytes], compression: str) -> Iterator[bytes]:
    import pyarrow

    if compression == "UNCOMPRESSED":
        return chunks_of(page)
    if compression == "SNAPPY":
        return unpack_snappy(page)
    if compression in ("GZIP", "ZSTD", "BROTLI"):
        unpacked = pyarrow.CompressedInputStream(pyarrow.PythonFile(page, "r"), compression.lower())
        return chunks_of(unpacked)
    raise CannotStreamError(f"{compression} cannot be unpacked in pieces")


class _Dictionary:
    """A dictionary keeps its values in a file, since the rows may refer to them in any order."""

    def __init__(self, entries: IO[bytes], count: int, read_value: _ValueReader) -> None:
        self._entries, self._read_value = entries, read_value
        self._starts = []
        for _ in range(count):
            self._starts.append(entries.tell())
            entries.seek(read_integer(entries, _LENGTH_BYTES), io.SEEK_CUR)

    def look_up(self, index: int) -> Value:
        if index >= len(self._starts):
            raise CannotStreamError("a row refers to a value that the dictionary lacks")
        self._entries.seek(self._starts[index])
        return self._read_value(self._entries)


def _read_rows(
    page: IO[bytes],
    header: _PageHeader,
    compression: str,
    defined_level: int,
    dictionary: _Dictionary | None,
    read_value: _ValueReader,
) -> Iterator[Value]:
    level_data = _read_levels(page, header.level_bytes or 0)
    body = stream_of(_unpack(page, compression)) if header.is_packed else page
    if header.level_bytes is None and defined_level:
        level_data = _read_levels(body, read_integer(body, _LENGTH_BYTES))
    levels = read_runs(level_data, defined_level.bit_length()) if defined_level else repeat(0)
    values = _read_values(body, header.encoding, dictionary, read_value)
    for level in islice(levels, header.values):
        if level > defined_level:
            raise CannotStreamError("a row has a higher level than its column allows")
        yield next(values) if level == defined_level else None
    for _ in chunks_of(body):  # A codec notices some damage only at the end of its data.
        pass


def _read_levels(stream: IO[bytes], size: int) -> IO[bytes]:
    if size > _MAX_LEVEL_BYTES:
        raise CannotStreamError("a page has too many levels")
    return io.BytesIO(read_exactly(stream, size))


def _read_values(
    body: IO[bytes], encoding: int, dictionary: _Dictionary | None, read_value: _ValueReader
) -> Iterator[Value]:
    if encoding == _PLAIN:
        yield from map(read_value, repeat(body))
    elif encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY) and dictionary:
        yield from map(dictionary.look_up, read_runs(body, bits=read_integer(body, 1)))
    else:
        raise CannotStreamError("a page has an unusual encoding")


def _read_value(stream: IO[bytes]) -> Content:
    size = read_integer(stream, _LENGTH_BYTES)
    if problem := size_problem(size):
        deque(_read_chunks(stream, size), maxlen=0)
        return UnreadableError(problem)
    return read_exactly(stream, size)


def _read_video(stream: IO[bytes]) -> Content:
    size = read_integer(stream, _LENGTH_BYTES)
    chunks = _read_chunks(stream, size)
    video = hold_video(size, chunks)
    deque(chunks, maxlen=0)  # A video that is refused has not been read.
    return video


def _read_chunks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    for passed in range(0, size, CHUNK_BYTES):
        yield read_exactly(stream, min(CHUNK_BYTES, size - passed))
