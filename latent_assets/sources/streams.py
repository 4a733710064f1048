"""This module streams large data in chunks, so that it never has to fit in memory."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from latent_assets.errors import SourceUnavailableError

CHUNK_BYTES = 2**20
MAX_BYTES_IN_MEMORY = 8 * 2**20


class NoTemporaryFileError(SourceUnavailableError):
    """The temporary folder is full, or cannot be written."""


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    while chunk := stream.read(CHUNK_BYTES):
        yield chunk


def stream_of(chunks: Iterable[bytes]) -> IO[bytes]:
    """Return a file that reads the chunks lazily, and that can seek only forward."""
    return io.BufferedReader(_ChunkReader(iter(chunks)))


@contextmanager
def spooled(chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """Copy the chunks into a seekable file, which spills to disk if it is large."""
    with tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY) as file:
        _write_all(chunks, file)
        file.seek(0)
        yield file


def shared_copy(chunks: Iterable[bytes]) -> tuple[IO[bytes], str]:
    """Copy the chunks into a temporary file, and return it with a path that other processes open.

    Closing the file removes it. On Linux the file has no name, so not even a kill leaves it behind.
    """
    descriptors = f"/proc/{os.getpid()}/fd"
    has_no_name = os.path.realpath("/proc/self/fd") == descriptors
    create: Any = tempfile.TemporaryFile if has_no_name else tempfile.NamedTemporaryFile
    with ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(create(prefix="latent-assets-"))
        except OSError as error:
            raise _no_temporary_file(error) from None
        _write_all(chunks, file)
        on_failure.pop_all()
    return file, f"{descriptors}/{file.fileno()}" if has_no_name else file.name


def _write_all(chunks: Iterable[bytes], file: IO[bytes]) -> None:
    for chunk in chunks:
        try:
            file.write(chunk)
            file.flush()
        except OSError as error:
            with suppress(OSError):  # Closing tries the same write again.
                file.close()
            raise _no_temporary_file(error) from None


def _no_temporary_file(error: OSError) -> NoTemporaryFileError:
    folder = tempfile.tempdir or "the temporary folder"
    return NoTemporaryFileError(
        f"cannot write a temporary file in {folder}: {error.strerror}. "
        "Make room there, or name another folder in TMPDIR."
    )


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + self._position if whence == io.SEEK_CUR else offset
        if whence == io.SEEK_END or target < self._position:
            raise io.UnsupportedOperation("a stream can seek only forward")
        while self._position < target and self.read(min(target - self._position, CHUNK_BYTES)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        self._position += size
        return size
