"""Reads an array by chunk. Unlike Zarr libraries, it raises where a file is absent."""

from typing import Any

import numpy as np
from awscrt.checksums import crc32c
from numpy.typing import NDArray

from latent_assets.errors import DamagedStoreError
from latent_assets.store.arrays import CHECKSUM, INDEX_ENTRY, array_metadata, blosc_codec, file_name
from latent_assets.store.files import Files
from latent_assets.store.local_files import LocalFiles
from latent_assets.store.nodes import metadata_path
from latent_assets.store.records import ArrayRecord


class ArrayReader:
    """Reads ranges of the first axis, checking every chunk. It holds no file open."""

    def __init__(self, files: Files, array: ArrayRecord) -> None:
        self._files = files
        self.record = array
        self._dtype = np.dtype(array.dtype).newbyteorder("<")
        self._indexes: dict[int, NDArray[np.uint64]] = {}
        self._checked_files: set[int] = set()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        step = self.record.chunk_length
        chunks = [self._chunk(number) for number in range(start // step, -(-stop // step))]
        joined = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        return joined[start % step :][: stop - start]

    def open_checked(self, file_number: int) -> int:
        """The descriptor of a file whose size and index are right. The caller closes it."""
        assert isinstance(self._files, LocalFiles)
        name = file_name(self.record.path, file_number, len(self.record.shape))
        if file_number not in self._checked_files:
            self._read_index(name, file_number)
            self._checked_files.add(file_number)
        return self._files.open_descriptor(name)

    def verify(self) -> None:
        """Check every byte, those that only other Zarr readers use included."""
        path = metadata_path(self.record.path)
        if self._files.read(path) != array_metadata(self.record):
            raise DamagedStoreError(f"{path} has changed")
        for number in range(-(-self.record.shape[0] // self.record.chunk_length)):
            self._chunk(number)

    def _chunk(self, number: int) -> NDArray[Any]:
        file_number, position = divmod(number, self.record.chunks_per_file)
        name = file_name(self.record.path, file_number, len(self.record.shape))
        if file_number not in self._indexes:
            self._indexes[file_number] = self._read_index(name, file_number)
        data = self._read_checked(name, *self._indexes[file_number][position].tolist())
        if self.record.compression == "zstd":
            data = blosc_codec(self._dtype.itemsize).decode(data)
        return np.frombuffer(data, self._dtype).reshape(-1, *self.record.shape[1:])

    def _read_index(self, name: str, file_number: int) -> NDArray[np.uint64]:
        expected, found = self.record.file_sizes[file_number], self._files.size(name)
        if found != expected:
            raise DamagedStoreError(f"{name} has {found:,} bytes, not {expected:,}")
        size = self.record.chunks_per_file * INDEX_ENTRY.size + CHECKSUM.size
        return np.frombuffer(self._read_checked(name, expected - size, size), "<u8").reshape(-1, 2)

    def _read_checked(self, name: str, offset: int, size: int) -> bytes:
        stored = self._files.read_range(name, offset, size)
        data, checksum = stored[: -CHECKSUM.size], stored[-CHECKSUM.size :]
        if len(stored) != size or checksum != CHECKSUM.pack(crc32c(data)):
            raise DamagedStoreError(f"{name} fails its checksum at byte {offset:,}")
        return data
