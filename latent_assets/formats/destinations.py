"""An export is staged in a hidden folder, and is atomically renamed into place once complete."""

import glob
import io
import json
import os
import posixpath
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from latent_assets.errors import ExportError, RecipeError, get_logger
from latent_assets.recipe.file_names import system_name_of, text_of
from latent_assets.sources import MAX_FOLDER_DEPTH
from latent_assets.store.local_files import sync

logger = get_logger(__name__)

_SYNCING_THREADS = 16
_BYTES_BETWEEN_WRITEBACKS = 2**23
# A smaller file is left to the final fsync, since starting its writeback saves no time.
_MIN_WRITEBACK_BYTES = 2**17


class Destination(NamedTuple):
    """A writer creates its files here. Each name is a relative path with forward slashes."""

    path: Path
    """The export will have this absolute path once it is complete."""
    open: Callable[[str], IO[bytes]]
    """This function creates a file, and the folders above it."""
    make_folder: Callable[[str], None]
    link: Callable[[str, str], None] | None = None
    """This function makes a name a symbolic link to a path. A zip file has no links."""

    def write_bytes(self, name: str, data: bytes) -> None:
        with self.open(name) as file:
            file.write(data)

    def write_json(self, name: str, value: object) -> None:
        self.write_bytes(name, json.dumps(value).encode())

    def path_of(self, name: str) -> str:
        """Return the final path of a file or folder, as text for a trainer's config."""
        return posixpath.join(text_of(str(self.path)), name).removesuffix("/")


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def require_outside(path: Path, holders: Iterable[str | Path]) -> None:
    """Raise RecipeError if an output would lie in one of `holders`: a store and its source."""
    for holder in map(Path, holders):
        if path.resolve().is_relative_to(holder.resolve()):
            raise RecipeError(f"{path} lies in {holder}, which is only read. Choose another place.")


@contextmanager
def staged(path: Path) -> Iterator[Destination]:
    """Yield a new folder or zip file, which appears at `path` only if the block succeeds."""
    path = path.resolve()
    _require_free(path)
    above = next(parent for parent in path.parents if parent.exists())
    prefix = f".{path.name}.partial-"
    for leftover in above.glob(f"{glob.escape(prefix)}*"):
        logger.warning("%s is another export's. Delete it unless that is still running.", leftover)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=above) as staging:
        result = Path(staging, path.name)
        with (_new_zip if is_zip(path) else _new_folder)(result, path) as destination:
            yield destination
        _require_free(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        result.rename(path)
        sync(path.parent)


def _require_free(path: Path) -> None:
    # A trainer would mix the files of an earlier export with the new ones.
    if path.exists() and (is_zip(path) or not path.is_dir() or any(path.iterdir())):
        raise ExportError(f"{path} exists, and was left as it is. Remove it, or choose another.")
    if path.is_mount() or path == Path.cwd():
        raise ExportError(f"{path} is in use, and cannot be replaced. Name a new folder in it.")


@contextmanager
def _new_folder(root: Path, final_path: Path) -> Iterator[Destination]:
    @cache
    def make_folder(name: str) -> None:
        if name.count("/") > MAX_FOLDER_DEPTH:  # A member of an archive can lie at any depth.
            raise ExportError(
                f"{name} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders. "
                "Move its samples up in the source, and run the recipe again."
            )
        (root / system_name_of(name)).mkdir(parents=True, exist_ok=True)

    def place(name: str) -> str:
        make_folder(name.rpartition("/")[0])
        return os.path.join(root, system_name_of(name))

    def open_file(name: str) -> IO[bytes]:
        return _EarlyWritebackFile(io.FileIO(place(name), "x"))

    def link(name: str, target: str) -> None:
        os.symlink(target, place(name))

    root.mkdir()
    yield Destination(final_path, open_file, make_folder, link)
    # The fsyncs run last, when most files have reached the disk and the calls can run in parallel.
    with ThreadPoolExecutor(_SYNCING_THREADS) as threads:
        for folder, _, names in os.walk(root):
            shares = [names[first::_SYNCING_THREADS] for first in range(_SYNCING_THREADS)]
            list(threads.map(partial(_sync_files, folder), filter(None, [*shares, ["."]])))


class _EarlyWritebackFile(io.BufferedWriter):
    """This file starts going to the disk at once, so that the disk works while the cores do."""

    _waiting_bytes = 0

    def write(self, data: Any) -> int:
        written = super().write(data)
        self._waiting_bytes += written
        if self._waiting_bytes >= _BYTES_BETWEEN_WRITEBACKS:
            self._start_writeback()
        return written

    def close(self) -> None:
        try:
            if self._waiting_bytes >= _MIN_WRITEBACK_BYTES:
                self._start_writeback()
        finally:
            super().close()

    def _start_writeback(self) -> None:
        self._waiting_bytes = 0
        self.flush()
        if sys.platform == "linux":
            # DONTNEED starts the writeback of dirty pages, and evicts only the clean ones.
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync_files(folder: str, names: list[str]) -> None:
    for path in (Path(folder, name) for name in names):
        if not path.is_symlink():  # A link is durable with its folder, and leads to the source.
            sync(path)


@contextmanager
def _new_zip(path: Path, final_path: Path) -> Iterator[Destination]:
    def open_member(name: str) -> IO[bytes]:
        # A bare ZipInfo has a fixed date, so the same export always gives the same bytes.
        return archive.open(zipfile.ZipInfo(name), "w")

    with zipfile.ZipFile(path, "x") as archive:
        yield Destination(final_path, open_member, archive.mkdir)
    sync(path)
