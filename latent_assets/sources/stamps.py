"""The quick check for changes, which opens no file."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.sources.remote_paths import Place, RemotePath

_FILE_STAMP_DIGITS = 16
_STATUS = struct.Struct("<QQQ")


class Stamp(NamedTuple):
    digest: str
    """Changes whenever the samples or their labels may have."""
    source_bytes: int


def stamp_files(root: Place, names: Sequence[str], labelling: object) -> Stamp:
    """`labelling` is JSON for whatever else decides the samples or their labels."""
    statuses = _statuses(root, names)
    listed = "\0".join(names).encode(errors="surrogatepass")
    digest = digest_json([digest_bytes(listed), labelling, digest_bytes(statuses)])
    return Stamp(digest, _total_size(statuses))


def stamp_sample(root: Place, *names: str) -> Stamp:
    """Of the files that hold it. Short, since a table has one for every row."""
    statuses = _statuses(root, names)
    return Stamp(digest_bytes(statuses)[:_FILE_STAMP_DIGITS], _total_size(statuses))


def _statuses(root: Place, names: Sequence[str]) -> bytes:
    if isinstance(root, RemotePath):
        return b"".join([_object_status(root, name) for name in names])
    folder = str(root)
    return b"".join([_status(f"{folder}/{name}") for name in names])


def _object_status(root: RemotePath, name: str) -> bytes:
    if not (entry := root.entry(name)):
        return bytes(_STATUS.size)
    tag = int(digest_bytes(entry.tag.encode()), 16) % 2**64
    return _STATUS.pack(entry.size, int(entry.modified), tag)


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
