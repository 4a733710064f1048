"""The quick check for changes, which opens no file."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from latent_assets.hashing import digest_bytes, digest_json

_FILE_STAMP_DIGITS = 16
_STATUS = struct.Struct("<QQQ")


class Stamp(NamedTuple):
    digest: str
    """Changes whenever the samples or their labels may have."""
    source_bytes: int


def stamp_files(root: str, names: Sequence[str], labelling: object) -> Stamp:
    """`labelling` is JSON for whatever else decides the samples or their labels."""
    statuses = b"".join([_status(f"{root}/{name}") for name in names])
    listed = "\0".join(names).encode(errors="surrogatepass")
    digest = digest_json([digest_bytes(listed), labelling, digest_bytes(statuses)])
    return Stamp(digest, _total_size(statuses))


def stamp_sample(*paths: str) -> Stamp:
    """Of the files that hold it. Short, since a table has one for every row."""
    statuses = b"".join(map(_status, paths))
    return Stamp(digest_bytes(statuses)[:_FILE_STAMP_DIGITS], _total_size(statuses))


def _total_size(statuses: bytes) -> int:
    return sum(status[0] for status in _STATUS.iter_unpack(statuses))


def _status(path: str) -> bytes:
    """Unpacked files often share a size and a modification time, and may then be renamed to each
    other. The change time tells them apart, and also makes `chmod` retry an unreadable file.
    """
    try:
        status = os.stat(path)
    except OSError:
        return bytes(_STATUS.size)
    return _STATUS.pack(status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64)
