"""Where a source's files are: a `Path`, or a remote place with as much of its behaviour."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Self

from latent_assets.errors import SourceError
from latent_assets.remote import is_url, storage_of
from latent_assets.remote.contract import Entry, Folder
from latent_assets.remote.streaming import ObjectReader
from latent_assets.remote.urls import split_url

Child = tuple[str, bool, bool]
"""A name in a folder, whether it is a folder, and whether it is a dead link."""

_SIBLINGS_LISTED_SINGLY = 16


@dataclass(frozen=True)
class RemotePath:
    """It and the paths made from it ask for each fact once, so they see the source as it was."""

    parts: tuple[str, ...]
    """The URL of the bucket or the dataset first."""
    _folders: dict[str, Folder] = field(default_factory=dict, compare=False, repr=False)
    _objects: dict[str, Entry] = field(default_factory=dict, compare=False, repr=False)
    """Those asked for by name, whose folder has not been listed."""
    _entered: dict[str, set[str]] = field(default_factory=dict, compare=False, repr=False)
    """It names, for each folder, the subfolders in or below which a listing was needed."""

    def __str__(self) -> str:
        return "/".join(self.parts)

    def __truediv__(self, names: object) -> Self:
        return replace(self, parts=self.parts + PurePosixPath(str(names)).parts)

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> Self:
        return replace(self, parts=self.parts[:-1] or self.parts)

    @property
    def parents(self) -> list[Self]:
        return [replace(self, parts=self.parts[:n]) for n in range(len(self.parts) - 1, 0, -1)]

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_dir(self) -> bool:
        if len(self.parts) > 1 and (above := self._folders.get(str(self.parent))):
            return self.name not in above.objects and self.name in above.folders
        return any(self._listed()) or len(self.parts) == 1

    def is_file(self) -> bool:
        return self.entry() is not None

    def entry(self, below: str = "") -> Entry | None:
        """Of this object, or of one below this folder."""
        url = f"{self}/{below}" if below else str(self)
        folder, _, name = url.rpartition("/")
        if listed := self._folders.get(folder):
            return listed.objects.get(name)
        if url not in self._objects:
            with suppress(FileNotFoundError):
                self._objects[url] = storage_of(url).head(url)
        return self._objects.get(url)

    def children(self, list_ahead: bool = False) -> Iterator[Child]:
        folders, objects = self._listed()
        if "" in folders:
            raise SourceError(f"{self} holds names with '//', which can be no keys. Rename them.")
        if list_ahead:
            unlisted = [name for name in folders if f"{self}/{name}" not in self._folders]
            if len(unlisted) > 1:
                self._list_together(unlisted)
        yield from ((name, True, False) for name in folders)
        yield from ((name, False, False) for name in objects)

    def read_bytes(self) -> bytes:
        return storage_of(url := str(self)).read(url)

    def open(self, mode: str, buffering: int) -> IO[bytes]:
        entry = self.entry() or storage_of(str(self)).head(str(self))
        return io.BufferedReader(ObjectReader(str(self), entry), buffering)

    def _listed(self) -> Folder:
        if (url := str(self)) not in self._folders:
            if above := self._much_entered_parent():
                above._list_together(["/".join(self.parts[len(above.parts) :])])
            else:
                self._folders[url] = storage_of(url).list_folder(url)
        return self._folders[url]

    def _much_entered_parent(self) -> Self | None:
        """A pattern or a list that has entered many subfolders is likely to enter many more."""
        for above in self.parents:
            entered = self._entered.setdefault(str(above), set())
            entered.add(self.parts[len(above.parts)])
            if len(entered) > _SIBLINGS_LISTED_SINGLY:
                return above
        return None

    def _list_together(self, subfolders: list[str]) -> None:
        self._folders.update(storage_of(url := str(self)).list_folders(url, subfolders))


SourcePath = Path | RemotePath


def places_of(locations: list[str]) -> list[SourcePath]:
    """Each location is an absolute path or a URL.

    A dataset on the Hub is pinned to its present commit. That becomes part of each of its paths,
    so every process that is given one reads what was listed.
    """
    knowing_nothing = RemotePath(())

    @cache
    def pinned(top: str) -> str:
        return storage_of(top).pinned(top)

    def remote(url: str) -> RemotePath:
        top, path = split_url(url)
        return replace(knowing_nothing, parts=(pinned(top),)) / path

    return [remote(text) if is_url(text) else Path(text) for text in locations]


def children_of(folder: SourcePath, list_ahead: bool = False) -> Iterator[Child]:
    """With `list_ahead`, a remote folder's own folders are listed too, all at once."""
    if isinstance(folder, RemotePath):
        yield from folder.children(list_ahead)
        return
    try:
        entries = os.scandir(folder)
    except OSError as error:
        raise SourceError(f"cannot list {folder}: {error.strerror}.") from error
    with entries:
        for entry in entries:
            is_dead = entry.is_symlink() and not os.path.exists(entry.path)
            yield entry.name, not is_dead and entry.is_dir(), is_dead
