"""A shard of loose files."""

import os
import stat
from collections.abc import Iterator, Sequence
from errno import ELOOP, ENOENT, ENOTDIR
from functools import partial

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.contract import Sample, size_problem
from latent_assets.sources.origin import Origin
from latent_assets.sources.stamps import Stamp, stamp_files, stamp_sample


class LooseFiles:
    def __init__(self, origin: Origin, keys: Sequence[str]) -> None:
        self._root = str(origin.root)
        self._keys = keys
        self._classes = origin.classes

    def stamp(self) -> Stamp:
        return stamp_files(self._root, self._keys, self._classes.labels(self._keys))

    def samples(self) -> Iterator[Sample]:
        stamps = [stamp_sample(f"{self._root}/{key}") for key in self._keys]
        total = sum(stamp.source_bytes for stamp in stamps) or 1
        for key, stamp in zip(self._keys, stamps, strict=True):
            read = partial(read_file, f"{self._root}/{key}")
            yield Sample(key, read, stamp.source_bytes / total, stamp=stamp.digest)

    def label(self, key: str) -> int:
        return self._classes.label(key)


def read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("not a regular file")
        if problem := size_problem(status.st_size):
            raise UnreadableError(problem)
        with open(path, "rb") as file:
            return file.read()
    except PermissionError:
        raise UnreadableError("no permission to read it") from None
    except OSError as error:
        if error.errno in (ENOENT, ENOTDIR, ELOOP) and os.path.islink(path):
            raise UnreadableError("a dead link") from None
        # A failing disk or a lost mount is no fault of the file, and must not become a reject.
        raise SourceError(f"cannot read {path}: {error.strerror}. Run again.") from error
