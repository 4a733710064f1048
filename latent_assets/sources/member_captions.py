"""Pairs an archive's samples with the captions that lie anywhere in it."""

import posixpath
from collections.abc import Iterable

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.captions import TABLES, agreed, caption_in_file, captions_in_table
from latent_assets.sources.origin import Rules

_Found = str | SourceError | None
"""An error waits until a sample turns out to need that member: a README need not be UTF-8."""


class MemberCaptions:
    def __init__(self, rules: Rules) -> None:
        named = rules.members.caption
        self._field = rules.columns.caption
        self._endings = ((f".{named}",) if named else (".txt", ".json")) * rules.captions
        self._tables = TABLES if rules.captions and not named else ()
        self._by_ending: dict[str, dict[str, _Found]] = {ending: {} for ending in self._endings}
        """Each by the stem."""
        self._listed: dict[str, str] = {}
        self.by_key: dict[str, str | None] = {}

    def may_be_in(self, name: str) -> bool:
        return name.lower().endswith(self._endings) or name.lower() in self._tables

    def add(self, key: str, content: bytes | UnreadableError) -> None:
        folder, name = posixpath.split(key)
        ending = next((e for e in self._endings if name.lower().endswith(e)), None)
        found: _Found
        try:
            if isinstance(content, UnreadableError):
                raise SourceError(f"cannot read the captions in {key}: {content}.")
            if not ending:
                table = captions_in_table(content, key, self._field)
                self._listed |= {posixpath.normpath(f"{folder}/{p}"): c for p, c in table.items()}
                return
            found = caption_in_file(content, key, self._field)
        except SourceError as error:
            if not ending:
                raise
            found = error
        if self._by_ending[ending].setdefault(key[: -len(ending)], found) != found:
            raise SourceError(f"{key} gives its sample a second caption. Pack it again with one.")

    def assign(self, keys: Iterable[str]) -> None:
        for key in keys:
            # A .txt outranks a .json, which often keeps an older text among other facts.
            beside = next(filter(None, (self._beside(key, e) for e in self._endings)), None)
            self.by_key[key] = agreed(key, [beside, self._listed.get(key)])

    def _beside(self, key: str, ending: str) -> str | None:
        """`a.b.jpg` takes `a.b.jpg.txt`, `a.b.txt`, or else WebDataset's `a.txt`."""
        (folder, stem), by_stem = posixpath.split(key), self._by_ending[ending]
        while stem and f"{folder}/{stem}" not in by_stem:
            stem = stem.rpartition(".")[0]
        if isinstance(found := by_stem.get(f"{folder}/{stem}"), SourceError):
            raise found
        return found
