"""Errors that a user can cause and mend. Each message gives the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class LatentAssetsError(Exception):
    """The base of them all. The command line prints these without a traceback."""


class RecipeError(LatentAssetsError):
    """The recipe, or the call that stands in for one, is wrong."""


class SourceError(LatentAssetsError):
    """The source is missing, ambiguous or broken."""


class SourceUnavailableError(SourceError):
    """A disk or a server failed while the source was read. That may pass."""


class RemoteError(LatentAssetsError, OSError):
    """Object storage failed or refused. It takes `OSError`'s number, reason and name."""

    def __str__(self) -> str:
        return f"cannot use {self.filename}: {self.strerror}."


class UnreadableError(LatentAssetsError):
    """One sample cannot be used. The message becomes the reason for its rejection."""


class ModelError(LatentAssetsError):
    """A model cannot be found or loaded, or gives values that cannot be stored."""


class StoreError(LatentAssetsError):
    """The path holds no store that can be used as asked."""


class DamagedStoreError(StoreError):
    """Something that was committed is missing or has changed."""


class ExportError(LatentAssetsError):
    """The store cannot be written in the format, or to the place, that was asked for."""


class RunError(LatentAssetsError):
    """A run could not finish its work."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or the others if none is near."""
    names = list(known)
    if nearest := get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Use one of: {abridge(names, 30)}."


def abridge(names: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + more


def printable(text: str) -> str:
    """The text with control characters, and bytes that are not UTF-8, written as escapes."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
