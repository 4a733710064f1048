"""Pairs an archive's samples with the captions that lie anywhere in it."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Container

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.caption_rules import CaptionRules, Doubts
from latent_assets.sources.captions import (
    agreed,
    caption_in_file,
    captions_in_table,
    warn_of_strays,
)


class MemberCaptions:
    def __init__(self, rules: CaptionRules) -> None:
        self._rules = rules
        self._doubts = Doubts(rules)
        self._by_ending: dict[str, dict[str, list[str | SourceError | None]]] = {
            ending: defaultdict(list) for ending in rules.endings(in_archive=True)
        }
        """Each by the stem. An error waits for a sample that needs it: a README may be anything."""
        self._listed: dict[str, list[str]] = defaultdict(list)
        self.by_key: dict[str, str | None] = {}

    def may_be_in(self, name: str) -> bool:
        return name.lower().endswith(tuple(self._by_ending)) or self._rules.is_table(name)

    def add(self, key: str, content: bytes | UnreadableError) -> None:
        folder, name = posixpath.split(key)
        if self._rules.is_table(name):
            with self._doubts.judged():
                table = captions_in_table(_readable(key, content), key, self._rules.field)
                for path, caption in table.items():
                    self._listed[posixpath.normpath(f"{folder}/{path}")].append(caption)
            return
        ending = next(ending for ending in self._by_ending if name.lower().endswith(ending))
        found = self._by_ending[ending][key[: -len(ending)]]
        try:
            found.append(caption_in_file(_readable(key, content), key, self._rules.field))
        except SourceError as error:
            found.append(error.with_traceback(None))

    def assign(self, keys: Collection[str]) -> None:
        taken = {key.rpartition(".")[0] for key in keys}
        for key in keys:
            with self._doubts.judged():
                beside = (self._beside(key, ending, taken) for ending in self._by_ending)
                first = next(filter(None, beside), None)
                self.by_key[key] = agreed(key, [first, *self._listed.get(key, ())])
        warn_of_strays([key for key in self._listed if key not in keys])

    def _beside(self, key: str, ending: str, taken: Container[str]) -> str | None:
        """`a.b.jpg` takes `a.b.jpg.txt` or `a.b.txt`; or else `a.txt`, unless there is `a.jpg`."""
        by_stem, stem = self._by_ending[ending], key.rpartition(".")[0]
        found = [*by_stem.get(key, ()), *by_stem.get(stem, ())]
        while not found and "." in posixpath.basename(stem):
            stem = stem.rpartition(".")[0]
            found = [] if stem in taken else by_stem.get(stem, [])
        if error := next((each for each in found if isinstance(each, SourceError)), None):
            raise error
        return agreed(key, (each for each in found if isinstance(each, str)))


def _readable(key: str, content: bytes | UnreadableError) -> bytes:
    if isinstance(content, UnreadableError):
        raise SourceError(f"cannot read the captions in {key}: {content}.")
    return content
