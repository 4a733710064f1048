"""This module reads one caption from a file or a record, and decides which errors are fatal.

A sidecar is a file beside a sample that holds its caption, as text or in a JSON object.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from latent_assets.errors import SourceError, SourceUnavailableError, get_logger
from latent_assets.recipe import CaptionSettings
from latent_assets.recipe.user_files import TooDeepError, decode_text, parse_json
from latent_assets.sources.file_types import METADATA_TABLES
from latent_assets.sources.placeholders import why_not_data
from latent_assets.sources.tables.fields import (
    RecordLimitError,
    choose_field,
    mentions_any,
    with_inner_fields,
)

logger = get_logger(__name__)

CAPTION_FIELDS = ("text", "caption", "prompt")
MAX_CAPTION_CHARACTERS = 2**20
MAX_CAPTIONS = 1000
MAX_SIDECAR_BYTES = 2**24
CAPTION_LISTS = "captions.json"
"""diffusion-pipe keeps each file's list of captions in a table of this name."""
SEPARATOR = "\0"
"""Under `several: all`, a sample's captions travel as one text, with this character between them.

No caption may hold the character, so the text can always be split again.
"""

_WARNINGS_SHOWN = 3


@dataclass(frozen=True)
class CaptionRules:
    """These rules say which files give captions.

    Attributes:
        are_read: Whether captions are looked for at all.
        are_needed: Whether a caption that cannot be used is an error, and not a warning.
        ending: The only ending that sidecars have, from `members.caption`.
        field: The field or column that holds the caption, from `columns.caption`.
        settings: The keys of the recipe's section `captions`.
    """

    are_read: bool = True
    are_needed: bool = False
    ending: str | None = None
    field: str | None = None
    settings: CaptionSettings = CaptionSettings()  # noqa: RUF009

    def as_stamped(self) -> list[object]:
        """Return the rules in the form that stamps hash. The order is part of the stored format."""
        stamped: list[object] = [self.are_read, self.are_needed, self.ending, self.field]
        if later := self.settings.model_dump(exclude_none=True, exclude={"table"}):
            stamped.append(later)
        return stamped

    def endings(self, in_archive: bool) -> tuple[str, ...]:
        """Return the sidecars' endings by priority. A `.json` caption is often the older one."""
        if not self.are_read or self.settings.table or self.settings.table_names:
            return ()
        if self.ending or self.field:
            return (f".{self.ending or 'json'}",)
        return (".txt", ".json", ".caption") if in_archive else (".txt", ".caption")

    def is_table(self, name: str) -> bool:
        if self.settings.table_names:
            return fnmatchcase(name, self.settings.table_names)
        are_elsewhere = self.ending or self.settings.table
        has_lists = self.settings.several == "all" and name.lower() == CAPTION_LISTS
        is_usual = has_lists or name.lower() in METADATA_TABLES
        return self.are_read and not are_elsewhere and is_usual

    def is_metadata(self, path: str) -> bool:
        """Tell whether a table that `is_table` has accepted is in Hugging Face's form."""
        return not (self.settings.table_names or path.lower().endswith(CAPTION_LISTS))

    def places_of(self, key: str) -> list[str]:
        """Return the keys beside which a sample's sidecar may lie.

        With `in_folder`, that folder replaces one of the sample's folders, or lies inside its own.
        """
        if not (folder := self.settings.in_folder):
            return [key]
        *folders, name = key.split("/")
        return [
            "/".join([*folders[:depth], folder.strip("/"), *folders[depth + 1 :], name])
            for depth in range(len(folders) + 1)
        ]

    def is_loose_caption_file(self, name: str) -> bool:
        return name.lower().endswith(self.endings(in_archive=False)) or self.is_table(name)


class SeveralCaptionsError(SourceError):
    """A sample has a list of captions, and the recipe does not say which of them to take."""


class CaptionErrorPolicy:
    """This policy turns errors about captions into warnings, unless the run needs captions.

    Lists of captions are a property of the whole dataset, so a rule about the layout warns of them
    once. `first_list` keeps the first such error for it.
    """

    def __init__(
        self, captions_are_needed: bool, warn: Callable[[str], None] = logger.warning
    ) -> None:
        self._captions_are_needed = captions_are_needed
        self.warn = warn
        self.first_list: str | None = None
        self._count = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Catch a `SourceError` in the block, and pass it to `warn_or_raise`."""
        try:
            yield
        except SourceError as error:
            self.warn_or_raise(error)

    def warn_or_raise(self, error: SourceError) -> None:
        is_fatal = self._captions_are_needed and not isinstance(error, RecordLimitError)
        if is_fatal or isinstance(error, SourceUnavailableError):
            raise error
        if isinstance(error, SeveralCaptionsError):
            self.first_list = self.first_list or str(error).partition(" Set `")[0]
            return
        self._count += 1
        if self._count <= _WARNINGS_SHOWN:
            self.warn(f"Captions are left out: {error}")


def caption_error(message: str) -> SourceError:
    """Return an error with this message, which also tells how to go on without captions."""
    return SourceError(f"{message} Or set `captions: false`.")


@contextmanager
def explaining_bad_encoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise caption_error(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def read_sidecar(
    read: Callable[[], bytes], size: int, name: str, rules: CaptionRules
) -> str | None:
    """Return the caption in a sidecar of `size` bytes. One that is too large is not read."""
    if size > MAX_SIDECAR_BYTES:
        raise RecordLimitError(
            f"{name} has {size:,} bytes, but the limit for a caption's file is "
            f"{MAX_SIDECAR_BYTES:,}. Shorten it, or move it away from its sample."
        )
    data, is_json = read(), name.lower().endswith(".json")
    if problem := why_not_data(data):
        raise caption_error(f"{name} {problem}")
    # Other JSON is not parsed. It may be large, as SA-1B's masks are, and its faults do no harm.
    if is_json and not mentions_any(data, [rules.field] if rules.field else CAPTION_FIELDS):
        return None
    with explaining_bad_encoding(name):
        text = decode_text(data)
    if not is_json:
        several = rules.settings.several
        return clean_caption(
            re.split(r"[\r\n]+", text) if several == "all" else text, name, several
        )
    record = parse_record(text, name)
    return caption_in_record(record, name, rules) if isinstance(record, dict) else None


def parse_record(text: str, holder: str) -> Any:
    """Parse JSON. Here and below, `holder` is the file, line or row that an error names."""
    try:
        return parse_json(text)
    except TooDeepError as error:
        raise RecordLimitError(f"{holder} cannot be read, as {error}. Flatten it.") from None
    except ValueError as error:
        raise caption_error(f"{holder} is not JSON ({error}). Mend it.") from None


def caption_in_record(record: Mapping[str, Any], holder: str, rules: CaptionRules) -> str | None:
    if "." in (rules.field or ""):
        record = with_inner_fields(record)
    field = choose_field(record, rules.field, CAPTION_FIELDS, holder)
    return clean_caption(record[field], holder, rules.settings.several) if field else None


def clean_caption(value: object, holder: str, several: str | None = None) -> str | None:
    """Return the text with plain line breaks and no outer white space, or None if it is blank.

    A list is treated as the recipe's `captions.several` says.
    """
    if isinstance(value, list):
        if len(value) > 1 and not several:
            raise SeveralCaptionsError(
                f"{holder} holds several captions, where one text is expected. Set "
                "`captions: {several: first}`, `captions: {several: all}` or `captions: false`."
            )
        texts = [text for each in value if (text := clean_caption(each, holder, several))]
        if several == "all":
            return joined_captions(texts, holder)
        value = "\n".join(texts if several == "join" else texts[:1])
    if value is None:
        return None
    if not isinstance(value, str):
        raise caption_error(f"{holder} holds {value!r:.40}, where one text is expected.")
    if len(value) > MAX_CAPTION_CHARACTERS:
        raise RecordLimitError(
            f"{holder} holds {len(value):,} characters, but the limit for a caption is "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    if re.search("[\0\ud800-\udfff]", value):
        raise caption_error(f"{holder} holds a NUL or half a character. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", value).strip().removeprefix("\ufeff").strip()
    if several == "first_line":
        text = text.partition("\n")[0].strip()
    return text or None


def joined_captions(captions: Iterable[str], holder: str) -> str | None:
    """Return a sample's clean captions as one text, for `several: all`."""
    joined = SEPARATOR.join(captions)
    if joined.count(SEPARATOR) >= MAX_CAPTIONS:
        raise RecordLimitError(
            f"{holder} gives a sample more than the limit of {MAX_CAPTIONS:,} captions. Keep fewer."
        )
    return joined or None


def first_caption(joined: str | None) -> str | None:
    return joined and joined.partition(SEPARATOR)[0]


def further_captions(joined: Mapping[str, str | None]) -> dict[str, list[str]]:
    """Return the captions after the first, for each key that has any."""
    several = ((key, text) for key, text in joined.items() if text and SEPARATOR in text)
    return {key: text.split(SEPARATOR)[1:] for key, text in several}
