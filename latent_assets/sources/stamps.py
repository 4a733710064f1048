"""The quick check for changes, which opens no file."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from latent_assets.hashing import digest_bytes, digest_json

_SAMPLE_STAMP_DIGITS = 16
_STATUS = struct.Struct("<QQqqq")


class Stamp(NamedTuple):
    digest: str
    """Changes whenever the samples or their labels may have."""
    source_bytes: int


def stamp_files(root: str, names: Sequence[str], labelling: object) -> Stamp:
    """`labelling` is JSON for whatever else decides the samples or their labels."""
    statuses = b"".join([_status(f"{root}/{name}") for name in names])
    listed = "\0".join(names).encode(errors="surrogatepass")
    digest = digest_json([digest_bytes(listed), labelling, digest_bytes(statuses)])
    return Stamp(digest, sum(status[0] for status in _STATUS.iter_unpack(statuses)))


def stamp_sample(*paths: str) -> str:
    """Short, since a table holds one for every row."""
    return digest_bytes(b"".join(map(_status, paths)))[:_SAMPLE_STAMP_DIGITS]


def _status(path: str) -> bytes:
    """Size, time and permissions. The last make `chmod` retry a file that could not be read."""
    try:
        status = os.stat(path)
    except OSError:
        return bytes(_STATUS.size)
    time = status.st_mtime_ns % 2**64
    return _STATUS.pack(status.st_size, time, status.st_mode, status.st_uid, status.st_gid)
