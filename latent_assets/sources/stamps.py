"""The quick check for changes, which opens no file.

A file's size and times tell whether it has changed. Its inode number tells whether its name now
leads to another file, which matters because files that were unpacked together share their times.
Some mounts number their inodes anew on each machine or day, so the numbers are kept apart from the
rest: a new number makes a run hash the file, but does not by itself stop a store's publication.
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
from latent_assets.sources.remote_paths import RemotePath, SourcePath

_FILE_STAMP_DIGITS = 16
_STATUS = struct.Struct("<QQQQ")
_STATUS_PARTS = np.dtype([("version", "V24"), ("inode", "<u8")])
_SPLIT_STATUS = struct.Struct("<24sQ")
_BEFORE_AN_INODE = ":"
_FILES_PER_GROUP = 16
# A group takes a tenth of this on a local disk whose metadata is cached.
_SECONDS_OF_A_SLOW_GROUP = 1e-3
_SLOW_GROUPS_IN_A_ROW = 2

NO_STATUS = bytes(_STATUS.size)
"""The status of a file that cannot be found, or that changed while it was read."""


class Stamp(NamedTuple):
    digest: str
    """This changes whenever the files' sizes or times, or the samples' labels, do."""
    source_bytes: int
    statuses: bytes = b""
    """The status of each file is kept, so that reading the shard need not ask again."""
    inodes: str = ""
    """This is a digest of the files' inode numbers. It is empty if they have no say."""

    def without_inodes(self) -> "Stamp":
        return self._replace(inodes="")


def stamp_files(names: Sequence[str], statuses: bytes, labelling: object) -> Stamp:
    """`labelling` is JSON for whatever else decides the samples or their labels."""
    listed = "\0".join(names).encode(errors="surrogatepass")
    versions = np.frombuffer(statuses, _STATUS_PARTS)["version"].tobytes()
    digest = digest_json([digest_bytes(listed), labelling, digest_bytes(versions)])
    return Stamp(digest, total_size(statuses), statuses, digest_inodes(statuses))


def digest_inodes(statuses: bytes) -> str:
    inodes = np.frombuffer(statuses, _STATUS_PARTS)["inode"]
    return digest_bytes(inodes.tobytes()) if inodes.any() else ""


def stamp_sample(statuses: bytes) -> str:
    """Digest the statuses of a sample's files. It is short, since a table has one for every row."""
    versions, inodes = b"", ""
    for version, inode in _SPLIT_STATUS.iter_unpack(statuses):
        versions += version
        inodes += f"{_BEFORE_AN_INODE}{inode:x}" if inode else ""
    return digest_bytes(versions)[:_FILE_STAMP_DIGITS] + inodes


def without_inodes(sample_stamp: str) -> str:
    """Return the part of a sample's stamp that stands for its files' sizes and times."""
    return sample_stamp.partition(_BEFORE_AN_INODE)[0]


def statuses_of(root: SourcePath, names: Sequence[str]) -> bytes:
    """Ask for the size and times of each file once, and return the answers one after another."""
    if isinstance(root, RemotePath):
        return b"".join([_object_status(root, name) for name in names])
    folder = str(root)

    def of_group(start: int) -> bytes:
        group = names[start : start + _FILES_PER_GROUP]
        return b"".join([file_status(f"{folder}/{system_name_of(name)}") for name in group])

    # Threads hide the latency of a network mount or a cold disk. Where answers come at once, they
    # would only queue for the interpreter's lock, so they start when the answers prove slow.
    starts, found, slow_groups = iter(range(0, len(names), _FILES_PER_GROUP)), [], 0
    for start in starts:
        started = time.monotonic()
        found.append(of_group(start))
        is_slow = time.monotonic() - started > _SECONDS_OF_A_SLOW_GROUP
        slow_groups = slow_groups + 1 if is_slow else 0
        if slow_groups == _SLOW_GROUPS_IN_A_ROW:
            found += concurrently(of_group, starts)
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
    """The change time shows a rename, and also makes `chmod` retry an unreadable file."""
    times = status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64
    return _STATUS.pack(status.st_size, *times, status.st_ino % 2**64)


def is_same_version(status: bytes, other: bytes) -> bool:
    """Say whether two statuses have the same size and times."""
    return bool(_SPLIT_STATUS.unpack(status)[0] == _SPLIT_STATUS.unpack(other)[0])


def _object_status(root: RemotePath, name: str) -> bytes:
    if not (entry := root.entry(name)):
        return NO_STATUS
    tag = int(digest_bytes(entry.tag.encode()), 16) % 2**64
    return _STATUS.pack(entry.size, int(entry.modified), tag, 0)
