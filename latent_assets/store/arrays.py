"""Zarr v3 sharded arrays, written as a stream.

zarr-python needs an array's length before its first write, and holds a whole file in memory. The
tests hold this module to zarr-python's and TensorStore's reading of the same files.
"""

import math
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from awscrt.checksums import crc32c
from numpy.typing import NDArray

from latent_assets.recipe import Compression
from latent_assets.store.files import Files, NewFile
from latent_assets.store.lanes import Lane, Lanes
from latent_assets.store.nodes import encode_node, metadata_path
from latent_assets.store.records import ArrayRecord

FILE_BYTES = 128 * 2**20
_MAX_CHUNKS_PER_FILE = 2**16  # keeps the index of tiny rows small
_ABSENT = 2**64 - 1
CHECKSUM = struct.Struct("<I")
INDEX_ENTRY = struct.Struct("<QQ")
_ZSTD_LEVEL = 3


class ArrayWriter:
    """Appends along the first axis of a new array, holding back less than one chunk."""

    def __init__(
        self,
        files: Files,
        lanes: Lanes,
        path: str,
        *,
        entry_shape: tuple[int, ...],
        dtype: str,
        dimensions: list[str],
        chunk_length: int,
        compression: Compression,
    ) -> None:
        self._files = files
        self._lanes = lanes
        self._path = path
        self._dimensions = dimensions
        self._chunk_length = chunk_length
        self._compression = compression
        self._held = np.empty((0, *entry_shape), np.dtype(dtype).newbyteorder("<"))
        chunk_bytes = chunk_length * math.prod(entry_shape) * self._held.itemsize
        self._chunks_per_file = min(max(FILE_BYTES // chunk_bytes, 1), _MAX_CHUNKS_PER_FILE)
        self._length = 0
        self._chunks = 0
        self._begun: list[tuple[_ArrayFile, Lane]] = []

    def append(self, entries: NDArray[Any]) -> None:
        """Other threads write the entries later, so the caller must not change them."""
        self._length += len(entries)
        entries = entries.astype(self._held.dtype, casting="equiv", copy=False)
        if len(self._held):
            entries = np.concatenate([self._held, entries])
        whole = len(entries) - len(entries) % self._chunk_length
        self._queue(entries[:whole].reshape(-1, self._chunk_length, *entries.shape[1:]))
        self._held = entries[whole:].copy()

    def finish(self) -> ArrayRecord:
        """Make the array durable."""
        if len(self._held):
            last = np.zeros((self._chunk_length, *self._held.shape[1:]), self._held.dtype)
            last[: len(self._held)] = self._held
            self._queue(last[None])
        is_last_file_open = self._chunks % self._chunks_per_file != 0
        # A lone file needs no index entries beyond its own chunks.
        self._chunks_per_file = min(self._chunks_per_file, self._chunks)
        if is_last_file_open:
            self._end_file()
        self._lanes.wait()
        for file, _ in self._begun:
            file.wait_until_durable()
        array = ArrayRecord(
            path=self._path,
            shape=[self._length, *self._held.shape[1:]],
            dtype=self._held.dtype.name,
            dimensions=self._dimensions,
            chunk_length=self._chunk_length,
            chunks_per_file=self._chunks_per_file,
            compression=self._compression,
            file_sizes=[file.size for file, _ in self._begun],
        )
        self._files.create(metadata_path(self._path), array_metadata(array))
        return array

    def close(self) -> None:
        """Abandon the unfinished files. The lanes must be closed first."""
        for file, _ in self._begun:
            file.close()

    def _queue(self, chunks: NDArray[Any]) -> None:
        while len(chunks):
            room = self._chunks_per_file - self._chunks % self._chunks_per_file
            if room == self._chunks_per_file:
                name = file_name(self._path, len(self._begun), self._held.ndim)
                new = _ArrayFile(self._files, name, self._compression)
                self._begun.append((new, self._lanes.next_lane()))
            (file, lane), part, chunks = self._begun[-1], chunks[:room], chunks[room:]
            self._lanes.submit(lane, partial(file.write, part), part.nbytes)
            self._chunks += len(part)
            if len(part) == room:
                self._end_file()

    def _end_file(self) -> None:
        file, lane = self._begun[-1]
        self._lanes.submit(lane, partial(file.finish, self._chunks_per_file))


class _ArrayFile:
    """One file of an array holds its chunks, each with a checksum, and then their index."""

    def __init__(self, files: Files, name: str, compression: Compression) -> None:
        self._open = partial(files.open_new, name)
        self._compression = compression
        self._file: NewFile | None = None
        self._chunk_sizes: list[int] = []
        self.size = 0
        self.wait_until_durable: Callable[[], object] = lambda: None

    def write(self, chunks: NDArray[Any]) -> None:
        self._file = self._file or self._open()
        pieces: list[bytes | memoryview] = []
        for chunk in np.ascontiguousarray(chunks).reshape(len(chunks), -1).view(np.uint8):
            data = chunk.data
            if self._compression == "zstd":
                data = blosc_codec(chunks.itemsize).encode(data)
            pieces += data, CHECKSUM.pack(crc32c(data))
            self._chunk_sizes.append(len(data) + CHECKSUM.size)
        self._file.write(pieces)

    def finish(self, index_length: int) -> None:
        assert self._file
        sizes = np.array(self._chunk_sizes)
        index = np.full((index_length, 2), _ABSENT, "<u8")
        index[: len(sizes)] = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)
        trailer = _with_checksum(index.tobytes())
        self._file.write([trailer])
        self.wait_until_durable = self._file.finish()
        self._file, self.size = None, sum(self._chunk_sizes) + len(trailer)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _with_checksum(data: bytes) -> bytes:
    return data + CHECKSUM.pack(crc32c(data))


def file_name(array_path: str, number: int, dimensions: int) -> str:
    return f"{array_path}/c.{number}" + ".0" * (dimensions - 1)


@cache
def blosc_codec(itemsize: int) -> Any:
    from numcodecs import Blosc  # slow to import, and most stores are not compressed

    return Blosc("zstd", _ZSTD_LEVEL, Blosc.SHUFFLE, typesize=itemsize)


def array_metadata(array: ArrayRecord) -> bytes:
    def named(name: str, **configuration: object) -> dict[str, object]:
        return {"name": name, "configuration": configuration}

    little_endian, checksum = named("bytes", endian="little"), {"name": "crc32c"}
    blosc = named(
        "blosc",
        cname="zstd",
        clevel=_ZSTD_LEVEL,
        shuffle="shuffle",
        typesize=np.dtype(array.dtype).itemsize,
        blocksize=0,
    )
    sharding = named(
        "sharding_indexed",
        chunk_shape=[array.chunk_length, *array.shape[1:]],
        codecs=[little_endian, *([blosc] if array.compression == "zstd" else []), checksum],
        index_codecs=[little_endian, checksum],
        index_location="end",
    )
    file_shape = [array.chunk_length * array.chunks_per_file, *array.shape[1:]]
    metadata = {
        "node_type": "array",
        "shape": array.shape,
        "data_type": array.dtype,
        "dimension_names": array.dimensions,
        # A lost file must not pass for data in other readers. No code is -1, and in int8 features
        # four bytes of -1 make a scale of NaN.
        "fill_value": -1 if np.issubdtype(array.dtype, np.integer) else "NaN",
        "chunk_grid": named("regular", chunk_shape=file_shape),
        "chunk_key_encoding": named("default", separator="."),
        "codecs": [sharding],
    }
    return encode_node(metadata, {})
