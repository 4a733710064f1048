"""Which files give captions, and what becomes of one that cannot be used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from latent_assets.errors import SourceError, SourceUnavailableError

logger = logging.getLogger(__name__)

_TABLES = ("metadata.jsonl", "metadata.csv")
_WARNINGS_SHOWN = 3


@dataclass(frozen=True)
class CaptionRules:
    are_read: bool = True
    are_needed: bool = False
    ending: str | None = None
    field: str | None = None

    def as_stamped(self) -> list[object]:
        """Return the rules as released stamps digest them. The order is part of the format."""
        return [self.are_read, self.are_needed, self.ending, self.field]

    def endings(self, in_archive: bool) -> tuple[str, ...]:
        """Of the files beside a sample. The first outranks the second, which is often older."""
        if self.ending or self.field:
            return (f".{self.ending or 'json'}",) * self.are_read
        return ((".txt", ".json") if in_archive else (".txt",)) * self.are_read

    def is_table(self, name: str) -> bool:
        return self.are_read and not self.ending and name.lower() in _TABLES

    def is_loose_caption_file(self, name: str) -> bool:
        return name.lower().endswith(self.endings(in_archive=False)) or self.is_table(name)


class CaptionLimitError(SourceError):
    """A caption, or what holds it, is over its limit. That costs the caption, and never the run."""


class Doubts:
    """A run that never asked for captions must not fail for them."""

    def __init__(self, rules: CaptionRules) -> None:
        self._are_errors = rules.are_needed
        self._count = 0

    @contextmanager
    def judged(self) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            self.judge(error)

    def judge(self, error: SourceError) -> None:
        is_fatal = self._are_errors and not isinstance(error, CaptionLimitError)
        if is_fatal or isinstance(error, SourceUnavailableError):
            raise error
        self._count += 1
        if self._count <= _WARNINGS_SHOWN:
            logger.warning("Captions are left out: %s", error)
