"""A shard of loose files."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from errno import ELOOP, ENOENT, ENOTDIR
from functools import partial

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.remote import concurrently, is_url, storage_of
from latent_assets.sources.caption_rules import Doubts
from latent_assets.sources.captions import agreed, caption_in_file
from latent_assets.sources.contract import MAX_SAMPLE_BYTES, Sample, read_failure, size_problem
from latent_assets.sources.origin import Origin
from latent_assets.sources.stamps import Stamp, stamp_files, stamp_sample


class LooseFiles:
    def __init__(self, origin: Origin, keys: Sequence[str]) -> None:
        self._root = origin.root
        self._keys = keys
        self._classes = origin.classes
        self._sources = origin.captions
        self._rules = origin.rules.captions
        self._doubts = Doubts(self._rules)
        self._captions: dict[str, str | None] = {}

    def stamp(self) -> Stamp:
        sidecars = [file for key in self._keys for file in self._sources.sidecars.get(key, ())]
        listed = {key: text for key in self._keys if (text := self._sources.listed.get(key))}
        labelling: object = self._classes.labels(self._keys)
        if sidecars or listed:
            labelling = [
                labelling,
                listed,
                astuple(self._rules),
                stamp_files(self._root, sidecars, "").digest,
            ]
        return stamp_files(self._root, self._keys, labelling)

    def samples(self) -> Iterator[Sample]:
        stamps = [stamp_sample(self._root, key) for key in self._keys]
        root = str(self._root)
        # First, so that one that cannot be used fails the shard before it is encoded.
        if self._sources.sidecars or self._sources.listed:
            captions = (concurrently if is_url(root) else map)(self._read_caption, self._keys)
            self._captions = dict(zip(self._keys, captions, strict=True))
        total = sum(stamp.source_bytes for stamp in stamps) or 1
        for key, stamp in zip(self._keys, stamps, strict=True):
            read, share = partial(read_file, f"{root}/{key}"), stamp.source_bytes / total
            yield Sample(key, read, share, stamp=stamp.digest, is_remote=is_url(root))

    def label(self, key: str) -> int:
        return self._classes.label(key)

    def caption(self, key: str) -> str | None:
        return self._captions.get(key)

    def _read_caption(self, key: str) -> str | None:
        with self._doubts.judged():
            paths = (f"{self._root}/{file}" for file in self._sources.sidecars.get(key, ()))
            return agreed(key, [*self._sources.listed.get(key, ()), *map(self._caption_in, paths)])
        return None

    def _caption_in(self, path: str) -> str | None:
        try:
            return caption_in_file(read_file(path), path, self._rules.field)
        except UnreadableError as reason:
            raise SourceError(f"cannot read the caption {path}: {reason}.") from None


def read_file(path: str) -> bytes:
    if is_url(path):
        return _read_object(path)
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
        raise read_failure(path, error) from error


def _read_object(url: str) -> bytes:
    try:
        data = storage_of(url).read(url, range(MAX_SAMPLE_BYTES + 1))
        if len(data) > MAX_SAMPLE_BYTES:
            raise UnreadableError(size_problem(storage_of(url).head(url).size))
    except OSError as error:  # a refusal may be for expired credentials, so it rejects nothing
        raise read_failure(url, error) from None
    return data
