"""This module defines the interface of every kind of shard, and the size limit for a sample."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Protocol, runtime_checkable

from latent_assets.errors import SourceError, SourceUnavailableError, UnreadableError
from latent_assets.sources.stamps import Stamp

NO_LABEL = -1
MAX_SAMPLE_BYTES = 2**30
MAX_VIDEO_BYTES = 2**38
"""A video is never held in memory, but all of it is read for its hash."""

_LASTING_FAULTS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EEXIST)


@dataclass(frozen=True, slots=True)
class Sample:
    """A sample is one image or clip of a shard, before it is decoded.

    Attributes:
        key: The sample's path below the source's root.
        read: A picklable function that returns the bytes or raises `UnreadableError`.
        share: The sample's fraction of the shard's size, from 0 to 1, which measures progress.
        read_partner: The same for a second file, such as the moments in a REPA dataset.
        stamp: The stamp of the files that hold the sample, taken before they are read.
        is_remote: Whether reads are latency-bound, so that samples are best read concurrently.
        partners: Functions like `read` for the files of the controls and of the mask, by the names
            of their inputs. The function of a missing file raises `UnreadableError`.
        open: A picklable function that opens the sample as a seekable file, so that a video need
            not fit in memory. Without it, the bytes of `read` stand in for the file.
    """

    key: str
    read: Callable[[], bytes]
    share: float
    read_partner: Callable[[], bytes] | None = None
    stamp: str = ""
    is_remote: bool = False
    partners: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    open: Callable[[], AbstractContextManager[BinaryIO]] | None = None


class ShardSource(Protocol):
    """A shard source reads the files of one shard. `kinds.KINDS` lists the implementations."""

    def stamp(self) -> Stamp:
        """Return a stamp that changes when the shard's files do, without opening any of them."""

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        """Yield every sample once, in a fixed order. Raise `SourceError` if the shard is broken.

        Passing an earlier `stamp` of this shard, however old, avoids another `stat` of each file.
        """

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        """Return the stamp of what `samples` gave, or None if the files have changed since.

        `seen` maps each key to the sample's stamp, as the process that read the sample found it.
        """

    def label(self, key: str) -> int:
        """Return a sample's label. Exhaust `samples` first, since the labels may come last."""

    def caption(self, key: str) -> str | None:
        """Return a sample's caption. Exhaust `samples` first, since the captions may come last."""


@dataclass(frozen=True)
class Findings:
    """Findings are what reading a shard shows, besides the samples. Its sample table keeps them.

    Attributes:
        doubts: The warning of each rule about the layout that the shard has set off.
        ranked_classes: The label of each class that was numbered by the rank of its name. Other
            shards may have other classes, so publishing ranks them all again.
        stated_classes: The name of each label, if the shard's file lists those names.
        further_captions: The captions after the first, for each key that has any.
        repeats: How often an epoch has a sample, for each key that it has more than once.
    """

    doubts: dict[str, str] = field(default_factory=dict)
    ranked_classes: dict[str, int] = field(default_factory=dict)
    stated_classes: list[str] = field(default_factory=list)
    further_captions: dict[str, list[str]] = field(default_factory=dict)
    repeats: dict[str, int] = field(default_factory=dict)


@runtime_checkable
class _HasFindings(Protocol):
    def findings(self) -> Findings: ...


def findings_of(source: ShardSource) -> Findings:
    """Return the findings of a shard whose samples are exhausted. A shard source need have none."""
    return source.findings() if isinstance(source, _HasFindings) else Findings()


class Extent(NamedTuple):
    """An extent is the place of a member's bytes in its archive, and perhaps their checksum."""

    start: int
    size: int
    crc32: int | None = None


class Member(NamedTuple):
    """A member is one file in an archive. A format such as tar only has to yield these."""

    name: str
    size: int
    read: Callable[[], Iterator[bytes]] | None
    """`read` is valid only until the iterator advances. It is None for a link or a device."""
    locate: Callable[[], Extent] | None = None
    """`locate` is valid for as long. It is None unless the member is stored uncompressed."""

    def chunks(self) -> Iterator[bytes]:
        """Yield the member's bytes in chunks, or raise `UnreadableError`."""
        if self.read is None:
            raise UnreadableError("a link or device in the archive")
        if problem := size_problem(self.size):
            raise UnreadableError(problem)
        yield from self.read()

    def bytes_or_error(self) -> bytes | UnreadableError:
        try:
            return b"".join(self.chunks())
        except UnreadableError as reason:
            return reason


class BrokenArchiveError(Exception):
    """An archive is truncated or damaged, so that some of its samples cannot be found."""


def return_or_raise(data: bytes | UnreadableError) -> bytes:
    """Return bytes or raise an error. With `partial`, this is `read` for a preloaded sample."""
    if isinstance(data, UnreadableError):
        raise data
    return data


def limits_in_use() -> str:
    """Describe the size limit, so that oversized samples are retried when it changes."""
    return f"up to {MAX_SAMPLE_BYTES} bytes"


def size_problem(size: int) -> str | None:
    """Return the reason to reject a file of this many bytes, or None if it is within the limit."""
    if size > MAX_SAMPLE_BYTES:
        return f"{size:,} bytes is over the limit of {MAX_SAMPLE_BYTES:,}"
    return None


def video_size_problem(size: int) -> str | None:
    if size > MAX_VIDEO_BYTES:
        return f"{size:,} bytes is over the limit of {MAX_VIDEO_BYTES:,} for a video"
    return None


def read_failure(path: object, error: OSError) -> SourceError:
    """Return an error that fails the shard, because a failing disk must not reject a sample."""
    error_type = SourceError if error.errno in _LASTING_FAULTS else SourceUnavailableError
    return error_type(f"cannot read {path}: {error.strerror}. Run again.")
