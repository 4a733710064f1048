"""This module streams large data in chunks, so that it never has to fit in memory."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from latent_assets.errors import SourceUnavailableError

CHUNK_BYTES = 2**20
_MAX_SPOOLED_IN_MEMORY = 8 * 2**20


class NoTemporaryFileError(SourceUnavailableError):
    """The temporary folder is full, or cannot be written."""


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    while chunk := stream.read(CHUNK_BYTES):
        yield chunk


def stream_of(chunks: Iterable[bytes]) -> IO[bytes]:
    """Return a non-seekable file that reads the chunks lazily."""
    return io.BufferedReader(_ChunkReader(iter(chunks)))


@contextmanager
def spooled(chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """Copy the chunks into a seekable file, which spills to disk if it is large."""
    with tempfile.SpooledTemporaryFile(_MAX_SPOOLED_IN_MEMORY) as file:
        for chunk in chunks:
            try:
                file.write(chunk)
                file.flush()
            except OSError as error:
                with suppress(OSError):  # Closing tries the same write again.
                    file.close()
                folder = tempfile.tempdir or "the temporary folder"
                raise NoTemporaryFileError(
                    f"cannot write a temporary file in {folder}: {error.strerror}. "
                    "Make room there, or name another folder in TMPDIR."
                ) from None
        file.seek(0)
        yield file


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
