"""The few file operations that the store is built on. None of them changes a committed file.

`local_files.py` and `s3_files.py` implement them. zarr-python's stores and fsspec would not do,
because they neither sync nor lock, and the commits and the leases depend on both.
"""

import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeVar

from latent_assets.errors import DamagedStoreError
from latent_assets.remote import PathOrUrl

T = TypeVar("T")
R = TypeVar("R")

TEMPORARY_PREFIX = ".partial-"
# Unlike a lack of permission or of descriptors, these errors say that the file itself is bad.
_DAMAGE = (errno.EIO, errno.EBADMSG, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


class NewFile(Protocol):
    """A file that only its writer knows of."""

    def write(self, pieces: Sequence[bytes | memoryview]) -> None: ...

    def finish(self) -> None:
        """Make the file durable, and close it."""

    def close(self) -> None:
        """Abandon the file, unless it is finished."""


class Files(Protocol):
    """The files below one root, named by relative paths with forward slashes.

    Reading a missing file raises `DamagedStoreError`, but `modified` and `touch` raise
    `FileNotFoundError`.
    """

    @property
    def root(self) -> PathOrUrl: ...

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map a function that reads these files, overlapping the calls where that hides latency."""

    def exists(self, name: str) -> bool: ...

    def size(self, name: str) -> int: ...

    def modified(self, name: str) -> float: ...

    def children(self, folder: str) -> list[str]: ...

    def below(self, name: str) -> Iterator[str]:
        """Yield every file at or below this name."""

    def free_bytes(self) -> int | None:
        """Return the free space, or None if it is unknown. The root need not exist yet."""

    def read(self, name: str) -> bytes: ...

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """Return `length` bytes, or fewer if the file ends early."""

    def open_new(self, name: str) -> NewFile: ...

    def create(self, name: str, data: bytes) -> bool:
        """Make a file appear whole and durable. Return False if it existed already."""

    def create_locked(self, name: str, data: bytes) -> AbstractContextManager[object]:
        """Create a file that stays locked until the context is left or this process dies."""

    def is_locked(self, name: str) -> bool | None:
        """Tell whether a process has the file locked. Return None if the storage cannot tell."""

    def touch(self, name: str) -> None:
        """Set a file's time to now, without ever bringing a removed file back."""

    def remove(self, name: str) -> None:
        """Durably remove a file, or a folder and everything in it. It may be gone already."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn the errors of a missing or unreadable file into `DamagedStoreError`."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedStoreError(f"{name} is missing") from None
    except OSError as error:
        if error.errno not in _DAMAGE:
            raise
        raise DamagedStoreError(f"{name} cannot be read ({error.strerror})") from error
