"""The quick check for changes, which opens no file."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from latent_assets.hashing import digest_json


class Stamp(NamedTuple):
    digest: str
    """Changes whenever the samples or their labels may have."""
    source_bytes: int


def stamp_files(root: str, names: Sequence[str], labelling: object) -> Stamp:
    """`labelling` is JSON for whatever else decides the samples or their labels."""
    statuses = [_status(f"{root}/{name}") for name in names]
    return Stamp(digest_json([names, labelling, statuses]), sum(status[0] for status in statuses))


def _status(path: str) -> tuple[int, ...]:
    """Size, time and permissions. The last make `chmod` retry a file that could not be read."""
    try:
        status = os.stat(path)
    except OSError:
        return (0,)
    return status.st_size, status.st_mtime_ns, status.st_mode, status.st_uid, status.st_gid
