"""This module yields the members of a zip archive."""

import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import IO

from latent_assets.errors import UnreadableError
from latent_assets.sources.contract import BrokenArchiveError, Extent, Member
from latent_assets.sources.streams import chunks_of

ZIP_SUFFIXES = (".zip",)

_ENCRYPTED = 0x1
_UTF8_NAME = 0x800
# A member's local header has this mark, and ends in the lengths of its name and its extra field.
_LOCAL_MARK, _LOCAL_HEADER = b"PK\3\4", struct.Struct("<4s22xHH")
_DAMAGE = (zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, UnicodeError, OSError)


def zip_members(file: IO[bytes]) -> Iterator[Member]:
    """Yield every member but the folders, in the file's order, so that it is read forward."""
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise BrokenArchiveError(error) from error
    with archive:
        file.seek(0)  # The position measures progress, and zipfile has left it at the end.
        for member in sorted(archive.infolist(), key=attrgetter("header_offset")):
            if not member.is_dir():
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                read = None if is_link else partial(_read, archive, member)
                locate = partial(_locate, file, member) if read and _is_plain(member) else None
                yield Member(_name(member), member.file_size, read, locate)


def _name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    # From Python 3.12, `filename` may instead come from an extra field, which is UTF-8 already.
    if not member.flag_bits & _UTF8_NAME and name == member.orig_filename:
        # Many tools write UTF-8 without setting the flag, so zipfile decodes it as CP437.
        name = name.encode("cp437").decode(errors="surrogateescape")
    return name.replace("\\", "/")  # Some Windows tools write backslashes.


def _is_plain(member: zipfile.ZipInfo) -> bool:
    is_stored = member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & _ENCRYPTED
    return is_stored and member.compress_size == member.file_size and member.header_offset >= 0


def _locate(file: IO[bytes], member: zipfile.ZipInfo) -> Extent:
    """Find a member's bytes, whose place `zipfile` does not tell."""
    file.seek(member.header_offset)
    header = file.read(_LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(_LOCAL_MARK):
        raise UnreadableError("damaged in the archive: its header is missing")
    _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
    return Extent(file.tell() + name_bytes + extra_bytes, member.file_size, member.CRC)


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a member's bytes. Each has a checksum, so damage rejects only that member."""
    if member.flag_bits & _ENCRYPTED:
        raise UnreadableError("encrypted in the archive")
    try:
        with archive.open(member) as content:
            yield from chunks_of(content)
    except NotImplementedError:
        raise UnreadableError("packed by a method that Python's zipfile lacks") from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # Only real I/O errors have an errno.
            raise
        raise UnreadableError(f"damaged in the archive: {error}") from None
