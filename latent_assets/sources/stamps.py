"""This module makes stamps, which tell a run whether files have changed without opening them.

A file's *status* is its size, its two times and its inode number, packed into 32 bytes. A *stamp*
digests the statuses of a shard or of a sample. Stores record stamps, so their format is fixed.

The size and the times tell whether a file has changed. The inode number tells whether its name now
leads to another file, which matters because files that were unpacked together share their times.
Some mounts renumber their inodes on each machine or day, so the numbers are hashed separately. A
changed inode number makes a run hash the file, but does not by itself block publishing.
"""

import os
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.recipe.file_names import system_name_of
from latent_assets.remote import concurrently
from latent_assets.sources.paths import RemotePath, SourcePath

_FILE_STAMP_DIGITS = 16
_STATUS = struct.Struct("<QQQQ")
_VERSION_BYTES = 24
"""A file's *version* is the start of its status: its size and its times."""
_STATUS_PARTS = np.dtype([("version", f"V{_VERSION_BYTES}"), ("inode", "<u8")])
_SPLIT_STATUS = struct.Struct(f"<{_VERSION_BYTES}sQ")
_BEFORE_AN_INODE = ":"
_FILES_PER_GROUP = 16
# A group takes a tenth of this time on a local disk whose metadata is cached.
_SECONDS_OF_A_SLOW_GROUP = 1e-3
_SLOW_GROUPS_IN_A_ROW = 2

NO_STATUS = bytes(_STATUS.size)
"""A file has this status if it cannot be found, or if it changed while it was read."""


class Stamp(NamedTuple):
    """A stamp sums up the state of a shard's files.

    Attributes:
        digest: A text that changes with the files' sizes and times, and with the samples' labels.
        source_bytes: The total size of the files that hold the samples.
        statuses: The status of each file, so that reading the shard needs no second `stat`.
        inodes: A digest of the files' inode numbers, or `""` if they are not to be compared.
    """

    digest: str
    source_bytes: int
    statuses: bytes = b""
    inodes: str = ""

    def without_inodes(self) -> "Stamp":
        return self._replace(inodes="")


def stamp_files(names: Sequence[str], statuses: bytes, annotations: object) -> Stamp:
    """Stamp a shard. `annotations` is any other JSON data that affects samples or labels."""
    listed = "\0".join(names).encode(errors="surrogatepass")
    versions = np.frombuffer(statuses, _STATUS_PARTS)["version"].tobytes()
    digest = digest_json([digest_bytes(listed), annotations, digest_bytes(versions)])
    return Stamp(digest, total_size(statuses), statuses, digest_inodes(statuses))


def digest_inodes(statuses: bytes) -> str:
    inodes = np.frombuffer(statuses, _STATUS_PARTS)["inode"]
    return digest_bytes(inodes.tobytes()) if inodes.any() else ""


def stamp_sample(statuses: bytes) -> str:
    """Return the stamp of a sample's files, which is short because a store has one for each row."""
    versions, inodes = b"", ""
    for version, inode in _SPLIT_STATUS.iter_unpack(statuses):
        versions += version
        if inode:
            inodes += f"{_BEFORE_AN_INODE}{inode:x}"
    return digest_bytes(versions)[:_FILE_STAMP_DIGITS] + inodes


def without_inodes(sample_stamp: str) -> str:
    """Return the part of a sample's stamp that stands for its files' sizes and times."""
    return sample_stamp.partition(_BEFORE_AN_INODE)[0]


def statuses_of(root: SourcePath, names: Sequence[str]) -> bytes:
    """Return the packed statuses of the files, concatenated in order."""
    if isinstance(root, RemotePath):
        return b"".join([_object_status(root, name) for name in names])
    folder = str(root)

    def group_statuses(start: int) -> bytes:
        group = names[start : start + _FILES_PER_GROUP]
        return b"".join([file_status(f"{folder}/{system_name_of(name)}") for name in group])

    # Threads hide the latency of a network mount or a cold disk. When `stat` is fast they would
    # only contend for the GIL, so they start only after consecutive slow groups.
    starts, found, slow_groups = iter(range(0, len(names), _FILES_PER_GROUP)), [], 0
    for start in starts:
        started = time.monotonic()
        found.append(group_statuses(start))
        is_slow = time.monotonic() - started > _SECONDS_OF_A_SLOW_GROUP
        slow_groups = slow_groups + 1 if is_slow else 0
        if slow_groups == _SLOW_GROUPS_IN_A_ROW:
            found += concurrently(group_statuses, starts)
    return b"".join(found)


def split_statuses(statuses: bytes) -> list[bytes]:
    return [statuses[n : n + _STATUS.size] for n in range(0, len(statuses), _STATUS.size)]


def total_size(statuses: bytes) -> int:
    return sum(status[0] for status in _STATUS.iter_unpack(statuses))


def file_status(path: str) -> bytes:
    try:
        return packed_status(os.stat(path))
    except OSError:
        return NO_STATUS


def packed_status(status: os.stat_result) -> bytes:
    # The ctime reveals a rename, and also makes a run retry an unreadable file after `chmod`.
    times = status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64
    return _STATUS.pack(status.st_size, *times, status.st_ino % 2**64)


def is_same_version(status: bytes, other: bytes) -> bool:
    """Say whether two statuses have the same size and times."""
    return status[:_VERSION_BYTES] == other[:_VERSION_BYTES]


def _object_status(root: RemotePath, name: str) -> bytes:
    if not (info := root.info(name)):
        return NO_STATUS
    tag = int(digest_bytes(info.tag.encode()), 16) % 2**64
    return _STATUS.pack(info.size, int(info.modified), tag, 0)
