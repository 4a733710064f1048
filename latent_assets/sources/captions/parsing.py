"""This module reads one caption from a file or a record, and decides which errors are fatal.

A sidecar is a file beside a sample that holds its caption, as text or in a JSON object.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from latent_assets.errors import SourceError, SourceUnavailableError, get_logger
from latent_assets.recipe.user_files import TooDeepError, decode_text, encoding_of, parse_json

logger = get_logger(__name__)

CAPTION_FIELDS = ("text", "caption", "prompt")
MAX_CAPTION_CHARACTERS = 2**20
MAX_SIDECAR_BYTES = 2**24

_TABLE_NAMES = ("metadata.jsonl", "metadata.csv")
_WARNINGS_SHOWN = 3


@dataclass(frozen=True)
class CaptionRules:
    """These rules say which files give captions.

    Attributes:
        are_read: Whether captions are looked for at all.
        are_needed: Whether a caption that cannot be used is an error, and not a warning.
        ending: The only ending that sidecars have, from `members.caption`.
        field: The field or column that holds the caption, from `columns.caption`.
    """

    are_read: bool = True
    are_needed: bool = False
    ending: str | None = None
    field: str | None = None

    def as_stamped(self) -> list[object]:
        """Return the rules in the form that stamps hash. The order is part of the stored format."""
        return [self.are_read, self.are_needed, self.ending, self.field]

    def endings(self, in_archive: bool) -> tuple[str, ...]:
        """Return the sidecars' endings by priority. A `.json` caption is often the older one."""
        if not self.are_read:
            return ()
        if self.ending or self.field:
            return (f".{self.ending or 'json'}",)
        return (".txt", ".json") if in_archive else (".txt",)

    def is_table(self, name: str) -> bool:
        return self.are_read and not self.ending and name.lower() in _TABLE_NAMES

    def is_loose_caption_file(self, name: str) -> bool:
        return name.lower().endswith(self.endings(in_archive=False)) or self.is_table(name)


class CaptionLimitError(SourceError):
    """A caption or its file is over a limit. The caption is left out, and the run goes on."""


class CaptionErrorPolicy:
    """This policy turns errors about captions into warnings, unless the run needs captions."""

    def __init__(self, captions_are_needed: bool) -> None:
        self._captions_are_needed = captions_are_needed
        self._count = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Catch a `SourceError` in the block, and pass it to `warn_or_raise`."""
        try:
            yield
        except SourceError as error:
            self.warn_or_raise(error)

    def warn_or_raise(self, error: SourceError) -> None:
        is_fatal = self._captions_are_needed and not isinstance(error, CaptionLimitError)
        if is_fatal or isinstance(error, SourceUnavailableError):
            raise error
        self._count += 1
        if self._count <= _WARNINGS_SHOWN:
            logger.warning("Captions are left out: %s", error)


def caption_error(message: str) -> SourceError:
    """Return an error with this message, which also tells how to go on without captions."""
    return SourceError(f"{message} Or set `captions: false`.")


@contextmanager
def explaining_bad_encoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise caption_error(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def read_sidecar(read: Callable[[], bytes], size: int, name: str, field: str | None) -> str | None:
    """Return the caption in a sidecar of `size` bytes. One that is too large is not read."""
    if size > MAX_SIDECAR_BYTES:
        raise CaptionLimitError(
            f"{name} has {size:,} bytes, but the limit for a caption's file is "
            f"{MAX_SIDECAR_BYTES:,}. Shorten it, or move it away from its sample."
        )
    data, is_json = read(), name.lower().endswith(".json")
    # Other JSON is not parsed. It may be large, as SA-1B's masks are, and its faults do no harm.
    if is_json and not _mentions_any(data, [field] if field else CAPTION_FIELDS):
        return None
    with explaining_bad_encoding(name):
        text = decode_text(data)
    if not is_json:
        return clean_caption(text, name)
    record = parse_record(text, name)
    return caption_in_record(record, name, field) if isinstance(record, dict) else None


def _mentions_any(data: bytes, fields: Iterable[str]) -> bool:
    # Stripping NULs lets UTF-16 without a byte order mark match, so that it is reported later.
    text = data.decode(encoding_of(data), "replace").replace("\0", "").lower()
    return any(f'"{field.lower()}"' in text for field in fields)


def parse_record(text: str, holder: str) -> Any:
    """Parse JSON. Here and below, `holder` is the file, line or row that an error names."""
    try:
        return parse_json(text)
    except TooDeepError as error:
        raise CaptionLimitError(f"{holder} cannot be read, as {error}. Flatten it.") from None
    except ValueError as error:
        raise caption_error(f"{holder} is not JSON ({error}). Mend it.") from None


def caption_in_record(record: Mapping[str, Any], holder: str, named: str | None) -> str | None:
    field = choose_field(record, named, CAPTION_FIELDS, holder)
    return clean_caption(record[field], holder) if field else None


def clean_caption(value: object, holder: str) -> str | None:
    """Return the text with plain line breaks and no outer white space, or None if it is blank."""
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if value is None:
        return None
    if not isinstance(value, str):
        found = "several captions" if isinstance(value, list) else f"{value!r:.40}"
        raise caption_error(f"{holder} holds {found}, where one text is expected.")
    if len(value) > MAX_CAPTION_CHARACTERS:
        raise CaptionLimitError(
            f"{holder} holds {len(value):,} characters, but the limit for a caption is "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    if re.search("[\0\ud800-\udfff]", value):
        raise caption_error(f"{holder} holds a NUL or half a character. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", value).strip().removeprefix("\ufeff").strip() or None


def choose_field(
    fields: Iterable[str], named: str | None, usual: Iterable[str], holder: str
) -> str | None:
    """Return the field that the recipe has named, or else one with a usual name. Ignore case."""
    wanted = {name.lower() for name in ([named] if named else usual)}
    found = [field for field in fields if field.strip().lower() in wanted]
    if len(found) > 1 and named not in found:
        raise SourceError(f"{holder} has {' and '.join(found)}. Name one of them in `columns`.")
    return named if named in found else next(iter(found), None)
