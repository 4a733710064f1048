"""The few file operations that the store is built on. None writes into a committed file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from latent_assets.remote import PathOrUrl

T = TypeVar("T")
R = TypeVar("R")

TEMPORARY_PREFIX = ".partial-"


class NewFile(Protocol):
    """A file that only this writer knows of."""

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Append the pieces one after another."""

    def finish(self) -> Callable[[], object]:
        """It is durable once the function returned has returned."""

    def close(self) -> None:
        """Abandon it."""


class Files(Protocol):
    """The files below one root, named by relative paths with forward slashes.

    Reading one that is missing raises `DamagedStoreError`.
    """

    @property
    def root(self) -> PathOrUrl: ...

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """For work that reads these files. It overlaps the calls where that hides latency."""

    def exists(self, name: str) -> bool: ...

    def size(self, name: str) -> int: ...

    def modified(self, name: str) -> float:
        """Raises `FileNotFoundError`."""

    def children(self, folder: str) -> list[str]: ...

    def below(self, name: str) -> Iterator[str]:
        """Every file at or below this name."""

    def free_bytes(self) -> int | None:
        """None where that is not known. The root need not exist yet."""

    def read(self, name: str) -> bytes: ...

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """That many bytes, or fewer where the file ends early."""

    def open_new(self, name: str) -> NewFile: ...

    def create(self, name: str, data: bytes) -> bool:
        """Make a file appear whole and durable, unless it exists. True if this call made it."""

    def create_held(self, name: str, data: bytes) -> AbstractContextManager[object]:
        """Make a file with a new name appear. It is *held* until the result is left."""

    def is_held(self, name: str) -> bool | None:
        """None if the file system cannot tell. The kernel lets go when the holder dies."""

    def touch(self, name: str) -> None:
        """Raises `FileNotFoundError`, and never brings a removed file back."""

    def remove(self, name: str) -> None:
        """Durably remove a file, or a folder and all in it. It may be gone already."""
