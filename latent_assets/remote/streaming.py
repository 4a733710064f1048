"""This module opens a large remote object as a file, so that an archive needs no download."""

import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from latent_assets.remote import storage_of
from latent_assets.remote.contract import ObjectInfo

BLOCK_BYTES = 8 * 2**20
_BLOCKS_AT_ONCE = 4


class ObjectReader(io.RawIOBase):
    """This file reads one version of an object in blocks, and prefetches the next few."""

    def __init__(self, url: str, info: ObjectInfo) -> None:
        self._url = url
        self._info = info
        self._position = 0
        self._blocks: dict[int, Future[bytes]] = {}
        self._threads = ThreadPoolExecutor(_BLOCKS_AT_ONCE)
        self._failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._info.size}[whence]
        if base + offset < 0:
            raise OSError("a seek to before the start")
        self._position = base + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._info.size:
            return 0
        within = self._position % BLOCK_BYTES
        first = self._position - within
        starts = range(first, self._info.size, BLOCK_BYTES)[:_BLOCKS_AT_ONCE]
        self._blocks = {start: self._blocks.get(start) or self._fetch(start) for start in starts}
        self._failure = self._blocks[first].exception() or self._failure
        data = memoryview(self._blocks[first].result())[within : within + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        """Close, and re-raise a failed read's error, which zipfile reports as a damaged archive."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        super().close()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _fetch(self, start: int) -> Future[bytes]:
        part = range(start, start + BLOCK_BYTES)
        return self._threads.submit(storage_of(self._url).read, self._url, part, self._info.version)
