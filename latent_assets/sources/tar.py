"""The members of a tar archive, plain or gzip, streamed once."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, cast

from latent_assets.sources.archive_files import BrokenArchiveError
from latent_assets.sources.archives import Member
from latent_assets.sources.contract import size_problem

_GZIP_MAGIC = b"\x1f\x8b"
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)


def tar_members(file: IO[bytes]) -> Iterator[Member]:
    try:
        for member, content in _entries(file):
            if not member.isdir():
                yield Member(member.name, member.size, partial(_read, content) if content else None)
    except _DAMAGE as error:
        raise BrokenArchiveError(error) from error


def has_end_marker(file: IO[bytes]) -> bool | None:
    """None for a compressed one, which would have to be read whole."""
    if file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        return None
    file.seek(max(file.seek(0, os.SEEK_END) - tarfile.BLOCKSIZE, 0))
    return file.tell() % tarfile.BLOCKSIZE == 0 and file.read() == bytes(tarfile.BLOCKSIZE)


def _read(content: IO[bytes]) -> bytes:
    try:
        return content.read()
    except _DAMAGE as error:
        raise BrokenArchiveError(error) from error


def _entries(file: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each member, with its content if it is a file. Raises unless the archive is whole."""
    compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    file.seek(0)
    stream = _Blocks(cast(IO[bytes], gzip.GzipFile(fileobj=file)) if compressed else file)
    # Reading past the end marker finds archives joined by `cat`, and reaches gzip's checksum.
    while stream.skip_padding():
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
            while member := archive.next():
                yield member, archive.extractfile(member) if member.isreg() else None
                archive.members.clear()  # type: ignore[attr-defined]  # else it keeps them all
        # tarfile stops without a word at a missing or damaged header, too.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("a header is missing or invalid")
    if not stream.tell():
        raise tarfile.ReadError("the file is empty")


class _Blocks:
    """A stream that is read forward only and remembers the last read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._ahead = b""
        self.last_read = b""

    def skip_padding(self) -> bool:
        """Move to the next block that is not zeros. False at the end of the stream."""
        while block := self.read(tarfile.BLOCKSIZE):
            if any(block):
                self._ahead = block
                return True
        return False

    def read(self, size: int) -> bytes:
        # A member that large is rejected unread, so this is a header that lies about its size.
        if problem := size_problem(size):
            raise tarfile.ReadError(problem)
        head, self._ahead = self._ahead[:size], self._ahead[size:]
        self.last_read = head + self._stream.read(size - len(head))
        return self.last_read

    def tell(self) -> int:
        return self._stream.tell() - len(self._ahead)

    def seek(self, position: int) -> int:
        if position != self.tell():
            self._ahead = b""
            self._stream.seek(position)
        return position

    def seekable(self) -> bool:
        return True
