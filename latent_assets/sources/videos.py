"""This module opens a video as a seekable file, in memory that does not grow with the video.

A video on disk is read in place, whether it is a file or lies unpacked in an archive. Any other
video is first copied to a temporary file. The decode workers do the opening.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from latent_assets.errors import SourceError, SourceUnavailableError, UnreadableError
from latent_assets.sources import contract, stamps
from latent_assets.sources.contract import Extent, Member, Sample, read_failure, return_or_raise
from latent_assets.sources.paths import SourcePath, buffered_ranges
from latent_assets.sources.streams import MAX_BYTES_IN_MEMORY, chunks_of, shared_copy

_BUFFER_BYTES = 2**18


@contextmanager
def open_extent(descriptor: int, path: str, extent: Extent) -> Iterator[BinaryIO]:
    """Offer a part of an open file as a file. Raise `SourceError` if the file changes or fails.

    A video's clips are stamped before its end is read, so only a failure of the whole shard keeps
    them from being recorded for another version of the file.
    """
    before, failures = stamps.packed_status(os.fstat(descriptor)), list[SourceError]()

    def read(part: range) -> bytes:
        try:
            return os.pread(descriptor, len(part), extent.start + part.start)
        except OSError as error:
            failures.append(read_failure(path, error))
            raise failures[0] from error

    try:
        with buffered_ranges(read, extent.size, _BUFFER_BYTES) as file:
            if extent.crc32 is not None:
                _check_crc32(file, extent.crc32)
            yield cast(BinaryIO, file)
    finally:
        # A decoder may take either fault for damage, which would reject the video for good.
        if failures:
            raise failures[0]
        if not stamps.is_same_version(stamps.packed_status(os.fstat(descriptor)), before):
            raise _changed(path)


@dataclass(frozen=True)
class StoredVideo:
    """A stored video lies at `extent` in the local file `path`, while that file has this status."""

    path: str
    status: bytes
    extent: Extent
    temporary_file: IO[bytes] | None = None
    """A temporary file lasts as long as the object that holds it, in the process that wrote it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.status, self.extent)

    def __del__(self) -> None:
        if self.temporary_file:
            self.temporary_file.close()

    def read(self) -> bytes:
        if problem := contract.size_problem(self.extent.size):
            raise UnreadableError(problem)
        with self.open() as file:
            return file.read()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise read_failure(self.path, error) from error
        try:
            if not stamps.is_same_version(stamps.packed_status(os.fstat(descriptor)), self.status):
                raise _changed(self.path)
            with open_extent(descriptor, self.path, self.extent) as file:
                yield file
        finally:
            os.close(descriptor)


Content = bytes | StoredVideo | UnreadableError
"""An archive or a file of rows gives each of its files in one of these forms."""


def hold_video(size: int, chunks: Iterable[bytes]) -> Content:
    """Keep a video that streams by for a worker: in memory if it is small, and else on disk."""
    if problem := contract.video_size_problem(size):
        return UnreadableError(problem)
    try:
        if size <= MAX_BYTES_IN_MEMORY:
            return b"".join(chunks)
        file, path = shared_copy(chunks)
    except UnreadableError as reason:
        return reason
    status = os.fstat(file.fileno())
    return StoredVideo(path, stamps.packed_status(status), Extent(0, status.st_size), file)


def hold_member(member: Member, archive: SourcePath, status: bytes) -> Content:
    """Keep a video in an archive for a worker, which reads it in place if it can."""
    if member.read is None:
        return member.bytes_or_error()
    if problem := contract.video_size_problem(member.size):
        return UnreadableError(problem)
    if not (member.locate and isinstance(archive, Path)):
        return hold_video(member.size, member.read())
    try:
        return StoredVideo(str(archive), status, member.locate())
    except UnreadableError as reason:
        return reason


def sample_with(content: Content, key: str, share: float, stamp: str) -> Sample:
    """Return the sample of an archive's member or of a row."""
    opener = content.open if isinstance(content, StoredVideo) else None
    return Sample(key, reader_of(content), share, stamp=stamp, open=opener)


def reader_of(content: Content) -> Callable[[], bytes]:
    if isinstance(content, StoredVideo):
        return content.read
    return partial(return_or_raise, content)


def _check_crc32(file: IO[bytes], expected: int) -> None:
    found = 0
    for chunk in chunks_of(file):
        found = zlib.crc32(chunk, found)
    if found != expected:
        raise UnreadableError("damaged in the archive: its CRC-32 is not the stated one")
    file.seek(0)


def _changed(path: str) -> SourceUnavailableError:
    return SourceUnavailableError(f"{path} changed while it was read. Run again.")
