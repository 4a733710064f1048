"""The fast path of reading: one system call and one checksum for each row, straight into the batch.

It takes uncompressed rows of one chunk each. It reports no error: it hands back whatever it cannot
read, and the general path then reads that or says what is wrong.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from awscrt.checksums import crc32c
from numpy.typing import NDArray

from latent_assets.cores import usable_cores
from latent_assets.store.arrays import CHECKSUM
from latent_assets.store.open_files import NO_FILE, OPEN_FILES
from latent_assets.store.rows import ShardRows

_MAX_THREADS = 4
_LARGE_ROW = 2**17  # below this, threads spend their time waiting for the GIL
_UNMAPPED = 0

_Chunk = tuple[Any, int, int]
"""A target, a file's number and an offset."""


class _Map(NamedTuple):
    """For each row of a column: the number of its file, and its offset there."""

    files: NDArray[np.int32]
    offsets: NDArray[np.int64]


class DirectReader:
    """For all columns of one snapshot. `starts` are its shards' first rows, then its length."""

    def __init__(self, starts: NDArray[np.int64]) -> None:
        self._starts = starts
        self._maps: dict[str, _Map] = {}
        self._enrolled: list[int] = []
        weakref.finalize(self, OPEN_FILES.forget, self._enrolled)
        self._threads = min(usable_cores(), _MAX_THREADS)
        self._without_waiting = getattr(os, "RWF_NOWAIT", 0)

    def read_into(
        self,
        column: str,
        rows: NDArray[np.int64],
        targets: Iterable[Any],
        shape: tuple[int, ...],
        shard_rows: Callable[[int], ShardRows],
    ) -> list[int]:
        """Fill the contiguous targets, each of this shape. Returns the positions left unread."""
        if column not in self._maps:
            count = self._starts[-1]
            self._maps[column] = _Map(np.zeros(count, np.int32), np.zeros(count, np.int64))
        mapped = self._maps[column]
        if not (files := mapped.files[rows]).all():
            for shard in np.unique(
                np.searchsorted(self._starts, rows[files == _UNMAPPED], "right")
            ):
                self._map_shard(mapped, int(self._starts[shard - 1]), shard_rows(shard - 1))
            files = mapped.files[rows]

        chunks = list(zip(targets, files.tolist(), mapped.offsets[rows].tolist(), strict=True))
        threads = (
            min(self._threads, len(chunks)) if chunks and chunks[0][0].nbytes >= _LARGE_ROW else 1
        )
        if threads < 2:
            return self._read_cached_first(chunks, range(len(chunks)), shape)
        # One core cannot copy as fast as memory delivers. New threads need no care after a fork.
        own, *others = (range(first, len(chunks), threads) for first in range(threads))
        with ThreadPoolExecutor(len(others)) as pool:
            parts = [pool.submit(self._read_cached_first, chunks, part, shape) for part in others]
            unread = self._read_cached_first(chunks, own, shape)
        return sorted(unread + [position for part in parts for position in part.result()])

    def _read_cached_first(
        self, chunks: Sequence[_Chunk], positions: Iterable[int], shape: tuple[int, ...]
    ) -> list[int]:
        if self._without_waiting:
            try:
                positions = self._read(chunks, positions, shape, self._without_waiting)
            except OSError:  # not every file system offers it
                self._without_waiting = 0
            else:
                # Asked for together, the other rows come from the disk in parallel.
                for target, number, offset in map(chunks.__getitem__, positions):
                    OPEN_FILES.open(number).prefetch(offset, target.nbytes + CHECKSUM.size)
        return self._read(chunks, positions, shape, 0)

    def _read(
        self, chunks: Sequence[_Chunk], positions: Iterable[int], shape: tuple[int, ...], flags: int
    ) -> list[int]:
        # Every microsecond in this loop is a quarter of the time that a row of moments takes.
        unread, stored = [], bytearray(CHECKSUM.size)
        open_file, read, checksum = OPEN_FILES.open, os.preadv, crc32c
        for position in positions:
            target, number, offset = chunks[position]
            file = open_file(number)
            try:
                if (
                    file.shape == shape
                    and read(file.descriptor, (target, stored), offset, flags)
                    == target.nbytes + len(stored)
                    and checksum(target) == int.from_bytes(stored, "little")
                ):
                    continue
            except BlockingIOError:
                pass
            unread.append(position)
        return unread

    def _map_shard(self, mapped: _Map, start: int, shard: ShardRows) -> None:
        for array, members in shard.arrays_with_rows():
            record, rows = array.record, start + members[members < shard.samples]
            if record.compression != "none" or shard.is_sequence:
                mapped.files[rows] = NO_FILE
                continue
            numbers = OPEN_FILES.enrol(array)
            self._enrolled += numbers
            file_numbers, chunks = np.divmod(np.arange(len(rows)), record.chunks_per_file)
            row_bytes = math.prod(record.shape[1:]) * np.dtype(record.dtype).itemsize
            # The offsets first: another thread takes a row with a file for a mapped one.
            mapped.offsets[rows] = chunks * (row_bytes + CHECKSUM.size)
            mapped.files[rows] = np.array(numbers)[file_numbers]
