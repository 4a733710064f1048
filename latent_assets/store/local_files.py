"""This module has the file operations that a store is built on, for a local or mounted disk."""

import errno
import fcntl
import os
import secrets
import shutil
import stat
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO

from latent_assets.errors import DamagedStoreError, StoreError

TEMPORARY_PREFIX = ".partial-"

_BYTES_BETWEEN_FLUSHES = 8 * 2**20
_PIECES_PER_CALL = 1024  # Linux and macOS have this IOV_MAX.
# Unlike a lack of permission or of descriptors, these errors say that the file itself is bad.
_DAMAGE = (errno.EIO, errno.EBADMSG, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)
_SYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)


class NewLocalFile:
    """This is an uncommitted file. `finish` fsyncs it, and `close` abandons it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unflushed = 0
        with _writing(path):
            _make_folder(path.parent)
            self._file = path.open("xb", buffering=0)

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        rest = deque(pieces)
        with _writing(self._path):
            while rest:
                written = os.writev(self._file.fileno(), list(islice(rest, _PIECES_PER_CALL)))
                self._unflushed += written
                while rest and written >= len(rest[0]):
                    written -= len(rest.popleft())
                if written:
                    rest[0] = memoryview(rest[0])[written:]
            if self._unflushed >= _BYTES_BETWEEN_FLUSHES:
                self._start_flushing()

    def finish(self) -> None:
        with _writing(self._path):
            with self._file:
                os.fsync(self._file.fileno())
            sync(self._path.parent)

    def close(self) -> None:
        self._file.close()

    def _start_flushing(self) -> None:
        """Start asynchronous writeback, so that the fsync in `finish` has little left to do."""
        length, self._unflushed = self._unflushed, 0
        if sys.platform == "linux":
            # On dirty pages, DONTNEED starts writeback and does not evict them.
            start = self._file.tell() - length
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), start, length, os.POSIX_FADV_DONTNEED)


class LocalFiles:
    """This class accesses files by paths relative to `root`. It never modifies a committed file.

    Reading a missing file raises `DamagedStoreError`, but `modified` and `touch` raise
    `FileNotFoundError`.
    """

    map = staticmethod(map)  # Callers map reads with this, since S3's version is concurrent.

    def __init__(self, root: Path) -> None:
        if file := next(filter(Path.is_file, [root, *root.parents]), None):
            raise StoreError(f"{file} is a file, so it cannot hold a store. Choose another path.")
        self.root = root

    def exists(self, name: str) -> bool:
        # The frequent calls join strings, since pathlib takes longer than the system call.
        try:
            os.stat(f"{self.root}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def size(self, name: str) -> int:
        with reading(name):
            return (self.root / name).stat().st_size

    def modified(self, name: str) -> float:
        return (self.root / name).stat().st_mtime

    def children(self, folder: str) -> list[str]:
        try:
            return os.listdir(f"{self.root}/{folder}")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def below(self, name: str) -> Iterator[str]:
        """Yield every file at or below this name."""
        if (self.root / name).is_file():
            yield name
        for folder, _, names in os.walk(self.root / name):
            yield from (str(Path(folder, file).relative_to(self.root)) for file in names)

    def free_bytes(self) -> int | None:
        """Return the free space, or None if it is unknown. The root need not exist yet."""
        root = self.root.resolve()
        usage = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists()))
        return usage.free if usage.total else None

    def read(self, name: str) -> bytes:
        with reading(name), open(f"{self.root}/{name}", "rb", buffering=0) as file:
            return file.read()

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """Return `length` bytes, or fewer if the file ends early."""
        with reading(name):
            descriptor = os.open(f"{self.root}/{name}", os.O_RDONLY)
            try:
                return os.pread(descriptor, length, offset)
            finally:
                os.close(descriptor)

    def open_new(self, name: str) -> NewLocalFile:
        return NewLocalFile(self.root / name)

    def create(self, name: str, data: bytes) -> bool:
        """Create a file atomically and durably. Return False if it existed already."""
        path = self.root / name
        with _writing(path):
            with _temporary(path, data) as temporary:
                created = _link(temporary, path)
            sync(path.parent)
        return created

    def create_locked(self, name: str, data: bytes) -> IO[bytes]:
        """Create a file that stays locked until the result is closed or this process dies."""
        path = self.root / name
        with _writing(path), _temporary(path, data) as temporary:
            file = temporary.open("rb")
            with suppress(OSError):  # Some network mounts have no locks.
                fcntl.flock(file, fcntl.LOCK_SH)
            _link(temporary, path)
        return file

    def is_locked(self, name: str) -> bool | None:
        """Tell whether a process has the file locked. Return None if the storage cannot tell."""
        try:
            with (self.root / name).open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return True if isinstance(error, BlockingIOError) else None
        return False

    def touch(self, name: str) -> None:
        os.utime(self.root / name)

    def remove(self, name: str) -> None:
        """Durably remove a file, or a folder and everything in it. It may be gone already."""
        path = self.root / name
        with _writing(path), suppress(FileNotFoundError):
            _remove(path)
            sync(path.parent)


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


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Check the disk, and that you may write there."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Finished shards are kept. Make room, as `latent-assets gc` may, and run again."
        raise StoreError(f"cannot write to {path}: {error.strerror}. {fix}") from error


@contextmanager
def _temporary(path: Path, data: bytes) -> Iterator[Path]:
    """Yield an fsynced temporary file beside `path` that holds `data`."""
    _make_folder(path.parent)
    temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _link(existing: Path, new: Path) -> bool:
    """Create a hard link atomically. Return False if the name `new` is taken."""
    try:
        os.link(existing, new)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        raise StoreError(
            f"cannot make the hard link {new}: {error.strerror}. "
            "Put the store on a file system that has hard links."
        ) from error
    return True


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):  # Another `gc` may be removing the same files.
        if path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                _remove(child)
            path.rmdir()
        else:
            path.unlink()


def sync(path: Path) -> None:
    """Fsync a file or a folder. A new file survives a power cut only once its folder is synced."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some SMB mounts cannot sync a folder. Their server decides when a name is durable.
        if not (error.errno in _SYNC_UNSUPPORTED and stat.S_ISDIR(os.fstat(descriptor).st_mode)):
            raise
    finally:
        os.close(descriptor)
