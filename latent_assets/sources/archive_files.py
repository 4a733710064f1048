"""What shards share whose files each hold many samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.contract import Sample, read_failure
from latent_assets.sources.keys import place_of
from latent_assets.sources.origin import SourceContext
from latent_assets.sources.side_files import open_side_file
from latent_assets.sources.stamps import Stamp, split_statuses, stamp_files, statuses_of


class BrokenArchiveError(Exception):
    """An archive's members cannot all be found."""


class ArchiveFiles(ABC):
    def __init__(self, origin: SourceContext, archives: Sequence[str]) -> None:
        self._root = origin.root
        self._rules = origin.rules
        self._archives = archives
        self._at_start: Stamp | None = None

    def stamp(self) -> Stamp:
        statuses = statuses_of(self._root, self._archives)
        return stamp_files(self._archives, statuses, self._rules.as_stamped())

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        """A shard has one archive, so a new stamp costs too little to make do with an old one."""
        self._at_start = self.stamp()
        statuses = split_statuses(self._at_start.statuses)
        for archive, status in zip(self._archives, statuses, strict=True):
            path = place_of(self._root, archive)
            try:
                with open_side_file(path) as file:
                    yield from self._read(archive, status, file)
            except BrokenArchiveError as error:
                raise SourceError(
                    f"{path} is cut short or damaged ({error}). Replace it or remove it."
                ) from error
            except OSError as error:
                raise read_failure(path, error) from error

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        now = self.stamp()
        if not self._at_start or now.digest != self._at_start.digest:
            return None
        return now if now.inodes == self._at_start.inodes else now.without_inodes()

    @abstractmethod
    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]: ...


def deliver(content: bytes | UnreadableError) -> bytes:
    if isinstance(content, UnreadableError):
        raise content
    return content
