"""The array files that this process keeps open, a bounded number over all its stores."""

import itertools
import os
import resource
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache

from latent_assets.errors import DamagedStoreError
from latent_assets.store.array_reader import ArrayReader

NO_FILE = 1
"""A number that opens nothing. No file has 0 either."""

_MAX_OPEN_FILES = 4096
_SHARE_OF_FILE_LIMIT = 4


class OpenFile:
    """Closed when the last reference goes, so that no thread can close it under another."""

    __slots__ = ("descriptor", "shape")

    def __init__(self, descriptor: int = -1, shape: tuple[int, ...] | None = None) -> None:
        self.descriptor = descriptor
        self.shape = shape
        """Of its rows. None if it could not be opened."""

    def prefetch(self, offset: int, length: int) -> None:
        if sys.platform == "linux" and self.descriptor >= 0:
            os.posix_fadvise(self.descriptor, offset, length, os.POSIX_FADV_WILLNEED)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class OpenFiles:
    def __init__(self, limit: int) -> None:
        self._places: dict[int, tuple[ArrayReader, int]] = {}
        self._numbers = itertools.count(NO_FILE + 1)
        self.open = lru_cache(limit)(self._open)

    def enrol(self, array: ArrayReader) -> list[int]:
        """A number for each of its files."""
        numbers = [next(self._numbers) for _ in array.record.file_sizes]
        self._places.update({number: (array, n) for n, number in enumerate(numbers)})
        return numbers

    def forget(self, numbers: Iterable[int]) -> None:
        """An open file would keep its room on the disk after `gc`."""
        for number in numbers:
            del self._places[number]
        self.open.cache_clear()

    def _open(self, number: int) -> OpenFile:
        if number == NO_FILE:
            return OpenFile()
        array, file_number = self._places[number]
        try:
            return OpenFile(array.open_checked(file_number), tuple(array.record.shape[1:]))
        except DamagedStoreError:
            return OpenFile()


def _limit() -> int:
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY:
        return _MAX_OPEN_FILES
    return min(allowed // _SHARE_OF_FILE_LIMIT, _MAX_OPEN_FILES)


OPEN_FILES = OpenFiles(_limit())
