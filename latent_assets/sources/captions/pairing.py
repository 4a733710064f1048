"""This module pairs samples with the sidecars and table rows that caption them.

Loose files are paired when the source is listed, and an archive's members as the archive is read.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from latent_assets.errors import SourceError, UnreadableError, abridge
from latent_assets.sources import paths
from latent_assets.sources.captions import parsing
from latent_assets.sources.captions.from_tables import read_captions
from latent_assets.sources.captions.parsing import CaptionErrorPolicy, CaptionRules
from latent_assets.sources.contract import Member
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.selection import KeyFilter
from latent_assets.sources.streams import spooled
from latent_assets.sources.tables.columns import rows_by_key
from latent_assets.sources.tables.formats import Table, open_table

_MAX_HELD_CHARACTERS = 2**25
_MAX_HELD_FOR_EACH_SAMPLE = 2**12
# Three distinct results for a stem must include a conflict or an error, so more are not needed.
_MAX_RESULTS_FOR_A_STEM = 3


@dataclass(frozen=True)
class CaptionSources:
    """Caption sources are the places where the listing found captions for loose files.

    Attributes:
        sidecars: The files that may hold a sample's caption, by its key. The shard reads them.
        listed: The captions that tables give a sample, by its key.
        tables: The tables' own paths from the root.
    """

    sidecars: Mapping[str, list[str]] = field(default_factory=dict)
    listed: Mapping[str, list[str]] = field(default_factory=dict)
    tables: Sequence[str] = ()


def agreed_caption(key: str, found: Iterable[str | None]) -> str | None:
    """Return the one caption that was found for a sample. Raise if its files disagree."""
    if len(captions := set(filter(None, found))) > 1:
        raise parsing.caption_error(
            f"{key} has different captions in different files. Keep one, or choose the kind of "
            "file with `members.caption`."
        )
    return captions.pop() if captions else None


def find_sidecars(
    samples: Iterable[str], files: Collection[str], rules: CaptionRules
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the sidecars of each loose sample among `files`, and the files that are no sidecar."""
    sidecars: dict[str, list[str]] = {}
    unpaired, ordered = [], sorted(files)
    for ending in rules.endings(in_archive=False):
        by_stem: dict[str, list[str]] = defaultdict(list)
        for file in ordered:
            if file.lower().endswith(ending):
                by_stem[file[: -len(ending)]].append(file)
        paired = set()
        for key in samples if by_stem else ():
            for place in rules.places_of(key):
                # `a.jpg` takes `a.txt`, or `a.jpg.txt`.
                if found := by_stem.get(place.rpartition(".")[0], []) + by_stem.get(place, []):
                    sidecars.setdefault(key, found)
                    paired.update(found)
        unpaired += [file for same in by_stem.values() for file in same if file not in paired]
    return sidecars, unpaired


def read_loose_tables(
    root: SourcePath,
    samples: Collection[str],
    tables: Iterable[str],
    rules: CaptionRules,
    key_column: str | None,
    key_filter: KeyFilter,
    errors: CaptionErrorPolicy,
) -> dict[str, list[str]]:
    """Return the captions that tables give loose samples. A table may lie above the root."""
    listed: dict[str, list[str]] = defaultdict(list)
    for file in tables:
        path, is_metadata = paths.join_relative(root, file), rules.is_metadata(file)
        with errors.applied(), open_table(path, key_column, is_metadata) as table:
            captions = read_captions(table, rules, errors)
            for key, caption in zip(
                paths.keys_beside(root, file, captions), captions.values(), strict=True
            ):
                listed[key].append(caption)
    found = rows_by_key(samples, listed)
    # A table above a split also names the other splits' files, which have kept their whole paths.
    _warn_of_strays((k for k in listed if not (k.startswith("/") and found)), key_filter, errors)
    return found


class MemberCaptions:
    """This class pairs an archive's samples with the captions that lie anywhere in the archive.

    A caption may precede its sample, so captions are buffered until the archive ends. If the buffer
    fills, the rest are left for a second pass, which reads only those that have a sample.
    """

    def __init__(self, rules: CaptionRules, key_column: str | None, key_filter: KeyFilter) -> None:
        self._rules = rules
        self._key_column = key_column
        self._key_filter = key_filter
        self.errors = CaptionErrorPolicy(rules.are_needed)
        self._endings = rules.endings(in_archive=True)
        # Errors are deferred until a sample needs the sidecar, since it may be an unrelated README.
        self._by_stem_and_ending: dict[tuple[str, str], list[str | SourceError | None]] = {}
        self._from_tables: dict[str, list[str]] = defaultdict(list)
        self._held_characters = self._members_read = 0
        self._needs_second_pass = False
        self.by_key: dict[str, str | None] = {}

    def add(self, key: str, member: Member, samples_so_far: int) -> None:
        """Read a member that may hold captions, unless the buffer is full."""
        limit = _MAX_HELD_CHARACTERS + _MAX_HELD_FOR_EACH_SAMPLE * samples_so_far
        if self._held_characters + member.size > limit:
            self._needs_second_pass = True
        if not self._needs_second_pass:
            self._read(key, member, is_sample=lambda _: True)
            self._members_read += 1

    def assign(self, keys: Collection[str], second_pass: Iterator[tuple[str, Member]]) -> None:
        """Fill `by_key` at an archive's end. `second_pass` repeats what `add` was given."""
        if self._needs_second_pass:
            stems = sidecar_stems(keys, self._rules)
            names = {*keys, *(key.rpartition(".")[0] for key in keys)}
            for key, member in islice(second_pass, self._members_read, None):
                if self._is_table(key) or self._split_ending(key)[0] in stems:
                    self._read(key, member, names.__contains__)
        self._members_read, self._needs_second_pass = 0, False
        sample_stems = {key.rpartition(".")[0] for key in keys}
        listed = rows_by_key(keys, self._from_tables)
        for key in keys:
            with self.errors.applied():
                beside = (self._beside(key, ending, sample_stems) for ending in self._endings)
                first = next(filter(None, beside), None)
                self.by_key[key] = agreed_caption(key, [first, *listed.get(key, ())])
        _warn_of_strays(self._from_tables, self._key_filter, self.errors)

    def _read(self, key: str, member: Member, is_sample: Callable[[str], bool]) -> None:
        if self._is_table(key):
            with self.errors.applied():
                self._read_table(key, member, is_sample)
            return
        result: str | SourceError | None
        try:
            result = parsing.read_sidecar(
                lambda: b"".join(_chunks(key, member)), member.size, key, self._rules
            )
        except SourceError as error:
            result = type(error)(str(error))  # The error's context would keep the bytes alive.
        results = self._by_stem_and_ending.setdefault(self._split_ending(key), [])
        if result not in results and len(results) < _MAX_RESULTS_FOR_A_STEM:
            results.append(result)
            self._held_characters += len(key) + len(str(result))

    def _read_table(self, key: str, member: Member, is_sample: Callable[[str], bool]) -> None:
        def key_of(path: str) -> str:
            return posixpath.normpath(f"{posixpath.dirname(key)}/{path}")

        with spooled(_chunks(key, member)) as file:
            table = Table(file, key, self._key_column, is_metadata=self._rules.is_metadata(key))
            captions = read_captions(
                table, self._rules, self.errors, lambda p: is_sample(key_of(p))
            )
        for path, caption in captions.items():
            self._from_tables[key_of(path)].append(caption)
            self._held_characters += len(path) + len(caption)

    def _is_table(self, key: str) -> bool:
        return self._rules.is_table(posixpath.basename(key))

    def _split_ending(self, key: str) -> tuple[str, str]:
        ending = next(ending for ending in self._endings if key.lower().endswith(ending))
        return key[: -len(ending)], ending

    def _beside(self, key: str, ending: str, sample_stems: Container[str]) -> str | None:
        """Return the caption in the sample's sidecar with this ending.

        `a.b.jpg` takes `a.b.jpg.txt` or `a.b.txt`, or else `a.txt` unless there is an `a.jpg`.
        """
        results: list[str | SourceError | None] = []
        for place in self._rules.places_of(key):
            for number, stem in enumerate(stems_of(place)):
                if number < 2 or not (results or stem in sample_stems):
                    results += self._by_stem_and_ending.get((stem, ending), ())
        for result in results:
            if isinstance(result, SourceError):
                raise result
        return agreed_caption(key, (result for result in results if isinstance(result, str)))


def sidecar_stems(keys: Iterable[str], rules: CaptionRules) -> set[str]:
    """Return the keys, without their endings, of the members that would caption these samples."""
    return {stem for key in keys for place in rules.places_of(key) for stem in stems_of(place)}


def stems_of(key: str) -> Iterator[str]:
    """Yield the stems under which a sample may find its caption: `a.b.jpg`, `a.b` and `a`."""
    yield key
    while "." in key.rpartition("/")[2]:
        key = key.rpartition(".")[0]
        yield key


def _chunks(key: str, member: Member) -> Iterator[bytes]:
    try:
        yield from member.chunks()
    except UnreadableError as reason:
        raise SourceError(f"cannot read the captions in {key}: {reason}.") from None


def _warn_of_strays(keys: Iterable[str], key_filter: KeyFilter, errors: CaptionErrorPolicy) -> None:
    if strays := list(filter(key_filter.takes, keys)):
        errors.warn(f"A caption table lists files that are not samples: {abridge(strays, 3)}.")
