"""This module yields the members of a tar archive, plain or gzip, in one forward pass.

`tarfile` parses the headers. By itself it would take a damaged header for the archive's end, and
hold headers of any size in memory, so it reads through a stream that watches for both.
"""

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, cast

from latent_assets.sources.contract import BrokenArchiveError, Extent, Member
from latent_assets.sources.streams import chunks_of

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_HEADER_BYTES = 2**24
_MAX_NAME_CHARACTERS = 2**12
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)


def tar_members(file: IO[bytes]) -> Iterator[Member]:
    """Yield every member but the folders. Raise `BrokenArchiveError` unless the tar is whole."""
    try:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        file.seek(0)
        unpacked = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_compressed else file
        stream = _WatchedStream(unpacked)
        # Reading past the end marker finds archives joined by `cat`, and reaches gzip's checksum.
        while stream.skip_padding():
            yield from _members_up_to_end_marker(stream, is_compressed)
        if not stream.tell():
            raise tarfile.ReadError("the file is empty")
    except _DAMAGE as error:
        raise BrokenArchiveError(error) from error


def has_end_marker(file: IO[bytes]) -> bool | None:
    """Tell whether a tar has its end marker. Return None for gzip, which cannot seek to the end."""
    if file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        return None
    file.seek(max(file.seek(0, os.SEEK_END) - tarfile.BLOCKSIZE, 0))
    return file.tell() % tarfile.BLOCKSIZE == 0 and file.read() == bytes(tarfile.BLOCKSIZE)


def _members_up_to_end_marker(stream: "_WatchedStream", is_compressed: bool) -> Iterator[Member]:
    with stream.reading_headers():
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8")
    with archive:
        while member := _next_member(archive, stream):
            if not member.isdir():
                read = partial(_read, archive, member) if member.isreg() else None
                is_plain = read and not (is_compressed or member.issparse())
                locate = partial(Extent, member.offset_data, member.size) if is_plain else None
                yield Member(member.name, member.size, read, locate)
            # tarfile would keep the header of every member.
            archive.members.clear()  # type: ignore[attr-defined]
    if stream.last_read != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("a header is missing or invalid")


def _read(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    try:
        yield from chunks_of(cast(IO[bytes], archive.extractfile(member)))
    except _DAMAGE as error:
        raise BrokenArchiveError(error) from error


def _next_member(archive: tarfile.TarFile, stream: "_WatchedStream") -> tarfile.TarInfo | None:
    # tarfile keeps global PAX headers in memory, so they count toward each member's header limit.
    kept = sum(len(name) + len(value) for name, value in archive.pax_headers.items())
    with stream.reading_headers(kept):
        member = archive.next()
    # Older versions of tarfile seek backwards on a negative size, and then loop for ever.
    if member and (member.size < 0 or archive.offset <= member.offset):
        raise tarfile.ReadError("a member has a negative size")
    if member and len(member.name) > _MAX_NAME_CHARACTERS:
        raise tarfile.ReadError(
            f"a member's name is over the limit of {_MAX_NAME_CHARACTERS:,} characters"
        )
    return member


class _WatchedStream:
    """This stream limits the size of headers, and remembers what tarfile has read last."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._ahead = b""
        self._header_bytes: int | None = None
        self.last_read = b""

    @contextmanager
    def reading_headers(self, bytes_so_far: int = 0) -> Iterator[None]:
        """Limit the bytes read in this block, since tarfile holds a member's headers in memory."""
        self._header_bytes = bytes_so_far
        try:
            yield
        except RecursionError:
            raise tarfile.ReadError("a member has hundreds of extended headers") from None
        finally:
            self._header_bytes = None

    def skip_padding(self) -> bool:
        """Move to the next block that is not all zeros. Return False at the stream's end."""
        while block := self.read(tarfile.BLOCKSIZE):
            if any(block):
                self._ahead = block
                return True
        return False

    def read(self, size: int) -> bytes:
        if self._header_bytes is not None:
            self._header_bytes += size
            if size < 0 or self._header_bytes > _MAX_HEADER_BYTES:
                raise tarfile.ReadError(
                    f"a member's headers are over the limit of {_MAX_HEADER_BYTES:,} bytes"
                )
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
