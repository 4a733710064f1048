"""This module states what a kind of remote storage must offer to serve as a source.

fsspec's file systems are not used in its place, because a source must read exactly the version that
it listed, and an error must not include a server's response, which may quote credentials.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class ObjectInfo(NamedTuple):
    """An object's `tag` changes with its content, and its `version` is what `read` takes."""

    size: int
    modified: float
    tag: str
    version: str


class FolderContents(NamedTuple):
    """A folder holds subfolders and objects, whose names are relative to the folder."""

    folders: list[str]
    objects: dict[str, ObjectInfo]


class Storage(Protocol):
    """A storage raises `FileNotFoundError` for a missing object, and else another `OSError`."""

    def pinned(self, top: str) -> str:
        """Return the URL of the bucket or dataset, pinned to its current revision if it has one."""

    def head(self, url: str) -> ObjectInfo: ...

    def read(self, url: str, part: range | None = None, version: str | None = None) -> bytes:
        """Return the bytes in `part`, which may reach past the end. Read only this `version`."""

    def list_folder(self, url: str) -> FolderContents:
        """List one folder. A folder that does not exist is empty."""

    def list_folders(self, url: str, names: Sequence[str]) -> dict[str, FolderContents]:
        """List these subfolders of `url`, keyed by URL. The result may include other folders."""
