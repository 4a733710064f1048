"""A place in object storage, with as much of `Path`'s behaviour as a source needs."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Self

from latent_assets.errors import SourceError
from latent_assets.remote import concurrently, is_url, s3
from latent_assets.remote.streaming import ObjectReader
from latent_assets.remote.urls import SCHEME

Child = tuple[str, bool, bool]
"""A name in a folder, whether it is a folder, and whether it is a dead link."""


@dataclass(frozen=True)
class RemotePath:
    """It and the paths made from it ask for each fact once, so they see the source as it was."""

    parts: tuple[str, ...]
    """The bucket first."""
    _folders: dict[str, s3.Folder] = field(default_factory=dict, compare=False, repr=False)
    _objects: dict[str, s3.Entry] = field(default_factory=dict, compare=False, repr=False)
    """Those asked for by name, whose folder has not been listed."""

    def __str__(self) -> str:
        return SCHEME + "/".join(self.parts)

    def __truediv__(self, names: object) -> Self:
        return replace(self, parts=self.parts + PurePosixPath(str(names)).parts)

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> Self:
        return replace(self, parts=self.parts[:-1])

    @property
    def parents(self) -> list[Self]:
        return [replace(self, parts=self.parts[:n]) for n in range(len(self.parts) - 1, 0, -1)]

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_dir(self) -> bool:
        if above := self._folders.get(str(self.parent)):
            return self.name not in above.objects and self.name in above.folders
        return any(self._listed()) or len(self.parts) == 1

    def is_file(self) -> bool:
        return self.entry() is not None

    def entry(self, below: str = "") -> s3.Entry | None:
        """Of this object, or of one below this folder."""
        url = f"{self}/{below}" if below else str(self)
        folder, _, name = url.rpartition("/")
        if listed := self._folders.get(folder):
            return listed.objects.get(name)
        if url not in self._objects:
            with suppress(FileNotFoundError):
                self._objects[url] = s3.head(url)
        return self._objects.get(url)

    def children(self, list_ahead: bool = False) -> Iterator[Child]:
        folders, objects = self._listed()
        if "" in folders:
            raise SourceError(f"{self} holds names with '//', which can be no keys. Rename them.")
        if list_ahead:
            list(concurrently(RemotePath._listed, (self / name for name in folders)))
        yield from ((name, True, False) for name in folders)
        yield from ((name, False, False) for name in objects)

    def read_bytes(self) -> bytes:
        return s3.read(str(self))

    def open(self, mode: str, buffering: int) -> IO[bytes]:
        return io.BufferedReader(
            ObjectReader(str(self), self.entry() or s3.head(str(self))), buffering
        )

    def _listed(self) -> s3.Folder:
        if (url := str(self)) not in self._folders:
            self._folders[url] = s3.list_folder(url)
        return self._folders[url]


Place = Path | RemotePath


def places_of(locations: list[str]) -> list[Place]:
    """Each is an absolute path or a URL."""
    top = RemotePath(())
    return [top / text.removeprefix(SCHEME) if is_url(text) else Path(text) for text in locations]
