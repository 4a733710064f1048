"""What shards share whose files each hold many samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import IO

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.contract import Sample, read_failure
from latent_assets.sources.origin import Origin
from latent_assets.sources.stamps import Stamp, stamp_files

_READ_BUFFER = 2**20


class BrokenArchiveError(Exception):
    """An archive's members cannot all be found."""


class ArchiveFiles(ABC):
    def __init__(self, origin: Origin, archives: Sequence[str]) -> None:
        self._root = origin.root
        self._rules = origin.rules
        self._archives = archives

    def stamp(self) -> Stamp:
        label_map = self._rules.label_map
        labelling = [
            self._rules.content,
            self._rules.members.model_dump(),
            label_map and label_map.digest,
            self._rules.columns.model_dump(),
            astuple(self._rules.captions),
        ]
        return stamp_files(self._root, self._archives, labelling)

    def samples(self) -> Iterator[Sample]:
        for archive in self._archives:
            path = self._root / archive
            try:
                with path.open("rb", buffering=_READ_BUFFER) as file:
                    yield from self._read(archive, file)
            except BrokenArchiveError as error:
                raise SourceError(
                    f"{path} is cut short or damaged ({error}). Replace it or remove it."
                ) from error
            except OSError as error:
                raise read_failure(path, error) from error

    @abstractmethod
    def _read(self, archive: str, file: IO[bytes]) -> Iterator[Sample]: ...


def deliver(content: bytes | UnreadableError) -> bytes:
    if isinstance(content, UnreadableError):
        raise content
    return content
