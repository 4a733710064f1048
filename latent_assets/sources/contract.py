"""What every kind of shard offers the pipeline."""

import errno
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from latent_assets.errors import SourceError, SourceUnavailableError
from latent_assets.sources.stamps import Stamp

NO_LABEL = -1
MAX_SAMPLE_BYTES = 2**30

_LASTING_FAULTS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EEXIST)


@dataclass(frozen=True, slots=True)
class Sample:
    key: str
    read: Callable[[], bytes]
    """Gives its bytes or raises `UnreadableError`. It pickles, so that workers can call it."""
    share: float
    """Its part of the shard's size, from 0 to 1, to measure progress."""
    read_partner: Callable[[], bytes] | None = None
    """The same for its second file, if it has one."""
    stamp: str = ""
    """The quick check of the files that hold it, taken before it is read."""
    is_remote: bool = False
    """Whether reading it mostly waits, so that it pays to read several at once."""


class ShardSource(Protocol):
    def stamp(self) -> Stamp:
        """The quick check: it opens no file."""

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        """Every sample once, in a fixed order. Raises `SourceError` if the shard is broken.

        An earlier `stamp` of this shard, however old, saves asking about each file again.
        """

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        """Return the stamp that vouches for what `samples` gave, or None if there is none.

        `seen` has the stamp of each sample, by key, as the process that read it found it.
        """

    def label(self, key: str) -> int:
        """A sample's label. Valid once `samples` is exhausted, as labels may come last."""

    def caption(self, key: str) -> str | None:
        """Likewise."""


def limits_in_use() -> str:
    """Changes whenever a sample that was too large might now be read."""
    return f"up to {MAX_SAMPLE_BYTES} bytes"


def size_problem(size: int) -> str | None:
    if size > MAX_SAMPLE_BYTES:
        return f"{size:,} bytes is over the limit of {MAX_SAMPLE_BYTES:,}"
    return None


def read_failure(path: object, error: OSError) -> SourceError:
    """A failing disk or a lost mount is no fault of the file, and must not become a reject."""
    kind = SourceError if error.errno in _LASTING_FAULTS else SourceUnavailableError
    return kind(f"cannot read {path}: {error.strerror}. Run again.")
