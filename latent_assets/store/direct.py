"""This module reads rows straight into a batch, with one system call and one checksum for each.

This fast path handles uncompressed, single-chunk rows on a local disk. Rows that it cannot read
fall back to `rows.py`, which either reads them or reports the damage.
"""

import itertools
import math
import os
import resource
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
from awscrt.checksums import crc32c
from numpy.typing import NDArray

from latent_assets.cores import usable_cores
from latent_assets.errors import DamagedStoreError
from latent_assets.store.local_files import reading
from latent_assets.store.nodes import CHECKSUM_BYTES
from latent_assets.store.rows import ArrayReader, ShardRows

_MAX_OPEN_FILES = 4096
_MAX_THREADS = 4
_LARGE_ROW_BYTES = 2**17  # With smaller rows, threads spend their time waiting for the GIL.
# These ids are sentinels: the row's shard is not mapped yet, or the row needs the general path.
_UNMAPPED, _NO_FILE = 0, 1

_Read = tuple[Any, int, int]
"""A read is an array to fill, a file's id and an offset in that file."""
_RowMap = tuple[NDArray[np.int32], NDArray[np.int64]]
"""A column's map has each row's file id, and each row's offset in that file."""


class _OpenFile:
    """The last reference closes this file, so evicting it cannot race with a thread's read."""

    __slots__ = ("descriptor", "row_shape")

    def __init__(self, descriptor: int = -1, row_shape: tuple[int, ...] | None = None) -> None:
        self.descriptor = descriptor
        self.row_shape = row_shape

    def prefetch(self, offset: int, length: int) -> None:
        if sys.platform == "linux" and self.descriptor >= 0:
            os.posix_fadvise(self.descriptor, offset, length, os.POSIX_FADV_WILLNEED)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class OpenFiles:
    """This registry gives ids to array files, and keeps up to `limit` open in an LRU cache."""

    def __init__(self, limit: int) -> None:
        self._files: dict[int, tuple[ArrayReader, int]] = {}
        self._checked: set[int] = set()
        self._ids = itertools.count(_NO_FILE + 1)
        self.open = lru_cache(limit)(self._open)

    def register(self, array: ArrayReader) -> list[int]:
        """Return a new id for each of the array's files."""
        ids = [next(self._ids) for _ in array.record.file_sizes]
        self._files.update({file_id: (array, number) for number, file_id in enumerate(ids)})
        return ids

    def forget(self, ids: Iterable[int]) -> None:
        """Close these files, since an open file still uses disk space after `gc` deletes it."""
        for file_id in ids:
            del self._files[file_id]
            self._checked.discard(file_id)
        self.open.cache_clear()

    def _open(self, file_id: int) -> _OpenFile:
        """Open a file. If it is damaged, return a placeholder that matches no row's shape."""
        if file_id == _NO_FILE:
            return _OpenFile()
        array, number = self._files[file_id]
        try:
            if file_id not in self._checked:
                array.read_index(number)
                self._checked.add(file_id)
            with reading(name := array.record.file_name(number)):
                descriptor = os.open(f"{array.files.root}/{name}", os.O_RDONLY)
        except DamagedStoreError:
            return _OpenFile()
        return _OpenFile(descriptor, tuple(array.record.shape[1:]))


def _open_file_limit() -> int:
    """Return the limit on open files that all stores share: at most a quarter of the rlimit."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY:
        return _MAX_OPEN_FILES
    return min(allowed // 4, _MAX_OPEN_FILES)


OPEN_FILES = OpenFiles(_open_file_limit())


class DirectReader:
    """A direct reader serves one snapshot. `starts` has each shard's first row, then the total."""

    def __init__(self, starts: NDArray[np.int64]) -> None:
        self._starts = starts
        self._maps: dict[str, _RowMap] = {}
        self._file_ids: list[int] = []
        weakref.finalize(self, OPEN_FILES.forget, self._file_ids)
        self._threads = min(usable_cores(), _MAX_THREADS)
        self._cached_only_flag = getattr(os, "RWF_NOWAIT", 0)

    def read_into(
        self,
        column: str,
        rows: NDArray[np.int64],
        targets: Iterable[Any],
        shape: tuple[int, ...],
        shard_rows: Callable[[int], ShardRows],
    ) -> list[int]:
        """Fill the contiguous targets, each of this shape. Return the positions left unread."""
        if column not in self._maps:
            count = self._starts[-1]
            # Another thread may be filling in a map that it has just made, which must stay.
            self._maps.setdefault(column, (np.zeros(count, np.int32), np.zeros(count, np.int64)))
        file_of_row, offsets = self._maps[column]
        if not (file_ids := file_of_row[rows]).all():
            shards = np.searchsorted(self._starts, rows[file_ids == _UNMAPPED], "right") - 1
            for shard in set(shards.tolist()):  # `np.unique` would import all of `numpy.ma`.
                self._map_shard(self._maps[column], int(self._starts[shard]), shard_rows(shard))
            file_ids = file_of_row[rows]

        reads = list(zip(targets, file_ids.tolist(), offsets[rows].tolist(), strict=True))
        threads = min(self._threads, len(reads))
        if threads < 2 or reads[0][0].nbytes < _LARGE_ROW_BYTES:
            return self._read_cached_first(reads, range(len(reads)), shape)
        # One core cannot saturate the memory bandwidth. A new pool for each call is fork-safe.
        own, *others = (range(first, len(reads), threads) for first in range(threads))
        with ThreadPoolExecutor(len(others)) as pool:
            parts = [pool.submit(self._read_cached_first, reads, part, shape) for part in others]
            unread = self._read_cached_first(reads, own, shape)
        return sorted(unread + [position for part in parts for position in part.result()])

    def _read_cached_first(
        self, reads: Sequence[_Read], positions: Iterable[int], shape: tuple[int, ...]
    ) -> list[int]:
        """Read the rows that are in the page cache, then prefetch all the others and read them."""
        if self._cached_only_flag:
            try:
                positions = _read(reads, positions, shape, self._cached_only_flag)
            except OSError:  # Not every file system supports RWF_NOWAIT.
                self._cached_only_flag = 0
            else:
                for target, file_id, offset in map(reads.__getitem__, positions):
                    OPEN_FILES.open(file_id).prefetch(offset, target.nbytes + CHECKSUM_BYTES)
        return _read(reads, positions, shape, 0)

    def _map_shard(self, row_map: _RowMap, start: int, shard: ShardRows) -> None:
        file_of_row, offsets = row_map
        for array, members in shard.arrays_with_rows():
            record, rows = array.record, start + members[members < shard.samples]
            if record.compression != "none" or shard.is_sequence:
                file_of_row[rows] = _NO_FILE
                continue
            file_ids = OPEN_FILES.register(array)
            self._file_ids += file_ids
            file_numbers, chunks = np.divmod(np.arange(len(rows)), record.chunks_per_file)
            row_bytes = math.prod(record.shape[1:]) * np.dtype(record.dtype).itemsize
            # Set the offsets first, since other threads treat any row with a file id as mapped.
            offsets[rows] = chunks * (row_bytes + CHECKSUM_BYTES)
            file_of_row[rows] = np.array(file_ids)[file_numbers]


def _read(
    reads: Sequence[_Read], positions: Iterable[int], shape: tuple[int, ...], flags: int
) -> list[int]:
    """Read the rows at these positions, and return the positions of those that failed."""
    # A row of moments takes only four microseconds, so the loop avoids every look-up that it can.
    unread, stored = [], bytearray(CHECKSUM_BYTES)
    open_file, read, checksum = OPEN_FILES.open, os.preadv, crc32c
    for position in positions:
        target, file_id, offset = reads[position]
        file = open_file(file_id)
        try:
            if (
                file.row_shape == shape
                and read(file.descriptor, (target, stored), offset, flags)
                == target.nbytes + len(stored)
                and checksum(target) == int.from_bytes(stored, "little")
            ):
                continue
        except BlockingIOError:
            pass
        unread.append(position)
    return unread
