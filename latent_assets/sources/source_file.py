"""This module reads one loose file, on disk or in remote storage, and notes the version read."""

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from errno import ELOOP, ENOENT, ENOTDIR, ENXIO, EOPNOTSUPP
from pathlib import Path
from typing import BinaryIO, Self

from latent_assets.errors import UnreadableError
from latent_assets.recipe.file_names import system_name_of
from latent_assets.remote import is_url, storage_of
from latent_assets.remote.contract import ObjectInfo
from latent_assets.remote.streaming import ObjectReader
from latent_assets.sources import stamps, videos
from latent_assets.sources.contract import (
    MAX_SAMPLE_BYTES,
    Extent,
    Sample,
    read_failure,
    return_or_raise,
    size_problem,
    video_size_problem,
)
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.stamps import stamp_sample, total_size
from latent_assets.sources.streams import chunks_of

_NOT_REGULAR = "not a regular file"


@dataclass(slots=True)
class SourceFile:
    """Calling a source file returns its bytes, or raises `UnreadableError`.

    `status` is initially the one in the shard's stamp. Reading replaces it with the `fstat` of the
    open file, so that the store records the version that was really read.
    """

    path: str
    status: bytes
    listed_as: ObjectInfo | None = None
    """A remote file keeps its details, since asking the Hub again would list its whole folder."""

    @classmethod
    def below(cls, folder: SourcePath, name: str, status: bytes) -> Self:
        if isinstance(folder, Path):
            return cls(f"{str(folder).rstrip('/')}/{system_name_of(name)}", status)
        return cls(f"{folder}/{name}", status, folder.info(name))

    def __call__(self) -> bytes:
        if is_url(self.path):
            return self._read_object()
        try:
            with self._open_file(size_problem) as file:
                data = file.readall()
                after = stamps.packed_status(os.fstat(file.fileno()))
        except OSError as error:
            raise self._explain(error) from error
        if not stamps.is_same_version(after, self.status):
            self.status = stamps.NO_STATUS
        return data

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file as a video. A remote one is downloaded once, as it is read twice."""
        if is_url(self.path):
            with self._download() as file:
                yield file
            return
        try:
            with self._open_file(video_size_problem) as raw:
                whole = Extent(0, total_size(self.status))
                with videos.open_extent(raw.fileno(), self.path, whole) as file:
                    yield file
        except OSError as error:
            raise self._explain(error) from error

    def _open_file(self, find_size_problem: Callable[[int], str | None]) -> io.FileIO:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(descriptor)
            self.status = stamps.packed_status(status)
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableError(_NOT_REGULAR)
            if problem := find_size_problem(status.st_size):
                raise UnreadableError(problem)
            os.set_blocking(descriptor, True)
            return io.FileIO(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    def _explain(self, error: OSError) -> Exception:
        """Return the error that rejects the file, or the one that fails its shard."""
        self.status = stamps.file_status(self.path)
        if isinstance(error, PermissionError):
            return UnreadableError("no permission to read it")
        if error.errno in (ENOENT, ENOTDIR, ELOOP) and os.path.islink(self.path):
            return UnreadableError("a dead link")
        if error.errno in (ENXIO, EOPNOTSUPP) and not os.path.isfile(self.path):
            return UnreadableError(_NOT_REGULAR)  # A socket cannot even be opened.
        return read_failure(self.path, error)

    def _download(self) -> AbstractContextManager[BinaryIO]:
        try:
            info = self.listed_as or storage_of(self.path).head(self.path)
            with io.BufferedReader(ObjectReader(self.path, info)) as file:
                content = videos.hold_video(info.size, chunks_of(file))
        except OSError as error:
            raise read_failure(self.path, error) from None
        if isinstance(content, videos.StoredVideo):
            return content.open()
        return io.BytesIO(return_or_raise(content))

    def _read_object(self) -> bytes:
        storage = storage_of(self.path)
        try:
            data = storage.read(self.path, range(MAX_SAMPLE_BYTES + 1))
            if len(data) > MAX_SAMPLE_BYTES:
                raise UnreadableError(size_problem(storage.head(self.path).size))
        except OSError as error:  # Credentials may have expired, so fail the shard, not the sample.
            raise read_failure(self.path, error) from None
        return data


def stamp_as_read(sample: Sample) -> str:
    """Return the sample's stamp for the versions of its files that this process has read."""
    readers = [sample.read, sample.read_partner]
    if sample.partners:
        readers += map(sample.partners.get, sorted(sample.partners))
    files = [file for file in readers if isinstance(file, SourceFile)]
    return stamp_sample(b"".join(file.status for file in files)) if files else sample.stamp
