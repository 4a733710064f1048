"""The few file operations that the store is built on. None of them replaces a file."""

import os
import secrets
from pathlib import Path

from latent_assets.errors import StoreError

TEMPORARY_PREFIX = ".partial-"


class NewFile:
    """A file that only this writer knows of, durable once `finish` returns."""

    def __init__(self, path: Path) -> None:
        _make_folder(path.parent)
        self._path = path
        self._file = path.open("xb", buffering=0)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def finish(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())
        sync(self._path.parent)

    def close(self) -> None:
        self._file.close()


class Files:
    """The files below one root, named by relative paths with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def size(self, name: str) -> int:
        return (self.root / name).stat().st_size

    def children(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """That many bytes, or fewer where the file ends early."""
        descriptor = os.open(f"{self.root}/{name}", os.O_RDONLY)
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)

    def open_new(self, name: str) -> NewFile:
        return NewFile(self.root / name)

    def create(self, name: str, data: bytes) -> bool:
        """Make a file appear whole and durable, unless it exists. True if this call made it."""
        path = self.root / name
        _make_folder(path.parent)
        temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            created = _link(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
        sync(path.parent)
        return created


def _link(existing: Path, new: Path) -> bool:
    try:
        os.link(existing, new)
    except FileExistsError:
        return False
    except OSError as error:
        raise StoreError(
            f"cannot make the hard link {new}: {error.strerror}. "
            "A store needs a file system that has hard links, and room on it."
        ) from error
    return True


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    """A power cut can lose a synced file's name until its folder is synced too."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
