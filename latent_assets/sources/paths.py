"""This module lets the package treat folders on disk and in remote storage alike.

The module also converts between keys and paths. A key is UTF-8, while a path on disk follows the
locale, so the two can spell one name differently.
"""

import io
import math
import os
import posixpath
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from latent_assets.errors import SourceError
from latent_assets.recipe.file_names import system_name_of, text_of
from latent_assets.recipe.user_files import NotAFileError, open_file
from latent_assets.remote import is_url, storage_of
from latent_assets.remote.contract import FolderContents, ObjectInfo
from latent_assets.remote.streaming import ObjectReader
from latent_assets.remote.urls import split_url

MAX_FOLDER_DEPTH = 200

_SIBLINGS_LISTED_SINGLY = 16
_READ_BUFFER_BYTES = 2**20
_LOCAL_PEEK = {"limit": 2**23, "buffer": 2**12}
_REMOTE_PEEK = {"limit": 2**21, "buffer": 2**18}
_REMEMBERED_BYTES = 2**25
_BYTES_OF_AN_ENTRY = 2**10

FolderEntry = tuple[str, bool, bool]
"""An entry has a name, and tells whether that is a folder and whether it is a dead link."""


@dataclass(frozen=True)
class RemotePath:
    """A remote path has the methods of `Path` that a listing needs.

    The first of its `parts` is the URL of the bucket or the dataset. Derived paths share their
    parent's caches, so each request is made once and all paths see a consistent listing.
    """

    parts: tuple[str, ...]
    _folders: dict[str, FolderContents] = field(default_factory=dict, compare=False, repr=False)
    _objects: dict[str, ObjectInfo] = field(default_factory=dict, compare=False, repr=False)
    """This cache holds the objects that were looked up before their folder was listed."""
    _entered: dict[str, set[str]] = field(default_factory=dict, compare=False, repr=False)
    """Each folder maps to the subfolders in or below which a listing was needed."""

    def __str__(self) -> str:
        return "/".join(self.parts)

    def __truediv__(self, names: object) -> Self:
        return replace(self, parts=self.parts + PurePosixPath(str(names)).parts)

    @property
    def parent(self) -> Self:
        return replace(self, parts=self.parts[:-1] or self.parts)

    @property
    def parents(self) -> list[Self]:
        return [replace(self, parts=self.parts[:n]) for n in range(len(self.parts) - 1, 0, -1)]

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self.is_dir() or self.info() is not None

    def is_dir(self) -> bool:
        if len(self.parts) > 1 and (above := self._folders.get(str(self.parent))):
            return self.parts[-1] not in above.objects and self.parts[-1] in above.folders
        return any(self._contents()) or len(self.parts) == 1

    def info(self, below: str = "") -> ObjectInfo | None:
        """Describe this object, or the one `below` this folder. Return None if it is missing."""
        url = f"{self}/{below}" if below else str(self)
        folder, _, name = url.rpartition("/")
        if listed := self._folders.get(folder):
            return listed.objects.get(name)
        if url not in self._objects:
            with suppress(FileNotFoundError):
                self._objects[url] = storage_of(url).head(url)
        return self._objects.get(url)

    def entries(self, list_ahead: bool) -> Iterator[FolderEntry]:
        folders, objects = self._contents()
        if "" in folders:
            raise SourceError(f"{self} holds names with '//', which cannot be keys. Rename them.")
        if list_ahead:
            unlisted = [name for name in folders if f"{self}/{name}" not in self._folders]
            if len(unlisted) > 1:
                self._list_together(unlisted)
        yield from ((name, True, False) for name in folders)
        yield from ((name, False, False) for name in objects)

    def _contents(self) -> FolderContents:
        if (url := str(self)) not in self._folders:
            if above := self._often_entered_parent():
                above._list_together(["/".join(self.parts[len(above.parts) :])])
            else:
                self._folders[url] = storage_of(url).list_folder(url)
        return self._folders[url]

    def _often_entered_parent(self) -> Self | None:
        """Return an ancestor with many listed subfolders, so that the rest can be prefetched."""
        for above in self.parents:
            entered = self._entered.setdefault(str(above), set())
            entered.add(self.parts[len(above.parts)])
            if len(entered) > _SIBLINGS_LISTED_SINGLY:
                return above
        return None

    def _list_together(self, subfolders: list[str]) -> None:
        self._folders.update(storage_of(str(self)).list_folders(str(self), subfolders))


SourcePath = Path | RemotePath


def parse_locations(locations: list[str]) -> list[SourcePath]:
    """Return a path for each location, which is an absolute path or a URL.

    A dataset on the Hub is pinned to its present commit. The commit becomes part of each path, so
    every process that is given one reads what was listed.
    """
    with_shared_caches = RemotePath(())
    pinned = cache(lambda top: storage_of(top).pinned(top))

    def remote_path(url: str) -> RemotePath:
        top, path = split_url(url)
        return replace(with_shared_caches, parts=(pinned(top),)) / path

    return [remote_path(text) if is_url(text) else Path(text) for text in locations]


def join_key(folder: SourcePath, key: str) -> SourcePath:
    """Return the path of a key, or of any other text, below the folder."""
    return folder / (system_name_of(key) if isinstance(folder, Path) else key)


def join_relative(root: SourcePath, file: str) -> SourcePath:
    """Return the path of a file that is named from the root, perhaps with a leading `../`."""
    while file.startswith("../"):
        root, file = root.parent, file.removeprefix("../")
    return join_key(root, file)


def keys_beside(root: SourcePath, table: str, names: Iterable[str]) -> Iterator[str]:
    """Yield the key of each name that a table lists. One outside the root starts with a slash."""
    top, folder = root_prefix(root), posixpath.dirname(table)
    return (posixpath.normpath(posixpath.join(top, folder, n)).removeprefix(top) for n in names)


def root_prefix(root: SourcePath) -> str:
    """Return the text that turns a key into an absolute path, such as `/data/train/`."""
    return "/".join(["", *key_parts(root)[1:], ""])


def key_parts(path: SourcePath) -> tuple[str, ...]:
    """Return the path's names from the top down, decoded as in keys."""
    return tuple(map(text_of, path.parts)) if isinstance(path, Path) else path.parts


def folder_entries(folder: SourcePath, list_ahead: bool = False) -> Iterator[FolderEntry]:
    """Yield the folder's entries, with their names decoded as in keys.

    With `list_ahead`, the listings of a remote folder's subfolders are prefetched.
    """
    if isinstance(folder, RemotePath):
        yield from folder.entries(list_ahead)
        return
    try:
        entries = os.scandir(folder)
    except OSError as error:
        raise SourceError(f"cannot list {folder}: {error.strerror}.") from error
    with entries:
        for entry in entries:
            is_dead = entry.is_symlink() and not os.path.exists(entry.path)
            yield text_of(entry.name), not is_dead and entry.is_dir(), is_dead


def is_listable(folder: SourcePath) -> bool:
    return (isinstance(folder, RemotePath) or os.access(folder, os.R_OK)) and folder.is_dir()


def open_seekable(path: SourcePath) -> IO[bytes]:
    """Open an archive, a table or a list of labels. Refuse a pipe, a device or a socket."""
    if isinstance(path, RemotePath):
        info = path.info() or storage_of(str(path)).head(str(path))
        return io.BufferedReader(ObjectReader(str(path), info), _READ_BUFFER_BYTES)
    try:
        return open_file(path, _READ_BUFFER_BYTES)
    except NotAFileError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}. Replace or remove it.") from None


class PeekLimitError(Exception):
    """A look into a file has read as many bytes as it may."""


class _PeekedParts:
    """This cache keeps what looks into remote files have read, as a sensor repeats its listing.

    `lru_cache` would bound the number of the parts, and not their bytes.
    """

    def __init__(self) -> None:
        self._parts: OrderedDict[tuple[str, ObjectInfo, range], bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def read(self, url: str, info: ObjectInfo, part: range) -> bytes:
        key = url, info, part
        with self._lock:
            if key in self._parts:
                self._parts.move_to_end(key)
                return self._parts[key]
        data = storage_of(url).read(url, part, info.version)
        with self._lock:
            if key not in self._parts:
                self._parts[key] = data
                self._bytes += len(data) + _BYTES_OF_AN_ENTRY
            while self._bytes > _REMEMBERED_BYTES:
                self._bytes -= len(self._parts.popitem(last=False)[1]) + _BYTES_OF_AN_ENTRY
        return data


_PEEKED = _PeekedParts()


@contextmanager
def open_to_peek(path: SourcePath) -> Iterator[IO[bytes]]:
    """Open a file that raises `PeekLimitError` once a few megabytes of it have been read."""
    if isinstance(path, RemotePath):
        info = path.info() or storage_of(str(path)).head(str(path))
        yield buffered_ranges(partial(_PEEKED.read, str(path), info), info.size, **_REMOTE_PEEK)
        return
    with open_seekable(path) as file:
        number, size = file.fileno(), os.fstat(file.fileno()).st_size
        yield buffered_ranges(
            lambda part: os.pread(number, len(part), part.start), size, **_LOCAL_PEEK
        )


def buffered_ranges(
    read: Callable[[range], bytes], size: int, buffer: int, limit: float = math.inf
) -> IO[bytes]:
    """Return a seekable file whose bytes come from `read`, which is asked for at most `limit`."""
    return io.BufferedReader(_LimitedReader(read, size, limit), buffer)


class _LimitedReader(io.RawIOBase):
    def __init__(self, read: Callable[[range], bytes], size: int, limit: float) -> None:
        self._read, self._size, self._bytes_left = read, size, limit
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if base + offset < 0:
            raise OSError("a seek to before the start")
        self._position = base + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = range(self._position, min(self._position + len(buffer), self._size))
        self._bytes_left -= len(part)
        if self._bytes_left < 0:
            raise PeekLimitError
        data = self._read(part) if part else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def check_depth(folder: SourcePath, depth: int) -> None:
    """Refuse a folder that lies too deep. `depth` is the number of folders above it."""
    if depth > MAX_FOLDER_DEPTH:
        raise SourceError(
            f"{folder} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders. "
            "Move its files up, or remove it."
        )


def mount_hint(path: SourcePath) -> str:
    """Return the last sentence of an error about a path that is missing or empty."""
    return " Is its disk mounted?" if isinstance(path, Path) else ""
