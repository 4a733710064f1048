"""What shards share whose samples each have files of their own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from latent_assets.recipe.file_names import system_name_of
from latent_assets.sources.contract import Sample
from latent_assets.sources.remote_paths import SourcePath
from latent_assets.sources.source_file import SourceFile
from latent_assets.sources.stamps import (
    Stamp,
    split_statuses,
    stamp_sample,
    statuses_of,
    without_inodes,
)


class SeparateFiles(ABC):
    """The quick check asks for each file's status once. Reading it then confirms that status."""

    def __init__(self, root: SourcePath, names: Sequence[str]) -> None:
        """`names` are all the files that decide the shard, including those beside the samples."""
        self._root = root
        self._folder = str(root)
        self._names = names
        self._at_start: Stamp | None = None
        self._statuses: dict[str, bytes] = {}

    def stamp(self) -> Stamp:
        return self._stamp_of(statuses_of(self._root, self._names))

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        self._at_start = stamp or self.stamp()
        self._statuses = self._by_name(self._at_start)
        yield from self._samples()

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        if self._at_start and self._sample_stamps(self._at_start, seen) == seen:
            return self._at_start
        # A file may have changed long ago, between the quick check and the shard's turn.
        now = self.stamp()
        if (found := self._sample_stamps(now, seen)) == seen:
            return now
        is_steady = all(without_inodes(found[key]) == without_inodes(seen[key]) for key in seen)
        return now.without_inodes() if is_steady else None

    @abstractmethod
    def _stamp_of(self, statuses: bytes) -> Stamp:
        """`statuses` are in the order of the names."""

    @abstractmethod
    def _samples(self) -> Iterator[Sample]: ...

    def _files_of(self, key: str) -> Sequence[str]:
        return [key]

    def _file(self, name: str) -> SourceFile:
        below = system_name_of(name) if isinstance(self._root, Path) else name
        return SourceFile(f"{self._folder}/{below}", self._statuses[name])

    def _sample_stamp(self, key: str, statuses: Mapping[str, bytes]) -> str:
        return stamp_sample(b"".join([statuses[name] for name in self._files_of(key)]))

    def _sample_stamps(self, stamp: Stamp, keys: Iterable[str]) -> dict[str, str]:
        statuses = self._by_name(stamp)
        return {key: self._sample_stamp(key, statuses) for key in keys}

    def _by_name(self, stamp: Stamp) -> dict[str, bytes]:
        return dict(zip(self._names, split_statuses(stamp.statuses), strict=True))
