"""This module pairs samples with the sidecars and table rows that caption them.

Loose files are paired when the source is listed, and an archive's members as the archive is read.
"""

import errno
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath

from latent_assets.errors import SourceError, UnreadableError, abridge, get_logger
from latent_assets.sources import paths
from latent_assets.sources.captions import parsing
from latent_assets.sources.captions.metadata_tables import MetadataTable
from latent_assets.sources.captions.parsing import CaptionErrorPolicy, CaptionRules
from latent_assets.sources.contract import Member, read_failure
from latent_assets.sources.file_types import is_clutter_file
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.patterns import SourcePart
from latent_assets.sources.streams import spooled

logger = get_logger(__name__)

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


def caption_files_around(
    root: SourcePath, parts: Iterable[SourcePart], split: str | None, rules: CaptionRules
) -> Iterator[str]:
    """Yield the caption files that a walk misses: above a split, and along a pattern's folders."""
    split_depth, folders = len(PurePath(split or "").parts), set[SourcePath]()
    for part in parts:
        least_depth = len(part.root.parts) - split_depth
        for parent in {path.parent for path in part.paths}:
            folders.update(f for f in (parent, *parent.parents) if len(f.parts) >= least_depth)
    for folder in filter(_may_be_listed, folders):
        below = paths.key_parts(folder)[len(root.parts) :]
        steps = below or [".."] * (len(root.parts) - len(folder.parts))
        for name, is_folder, _ in paths.folder_entries(folder):
            if not is_folder and rules.is_loose_caption_file(name) and not is_clutter_file(name):
                yield "/".join([*steps, name])


def _may_be_listed(folder: SourcePath) -> bool:
    try:
        return paths.is_listable(folder)
    except OSError as error:
        # The user may lack permission outside the source. Any other error must propagate.
        if error.errno != errno.EACCES:
            raise
        return False


def find_captions(
    root: SourcePath, samples: Collection[str], files: Iterable[str], rules: CaptionRules
) -> CaptionSources:
    """Pair loose samples with caption `files`, which are paths from the root or from above it."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    listed: dict[str, list[str]] = defaultdict(list)
    tables, errors = [], CaptionErrorPolicy(rules.are_needed)
    top = "/".join(["", *paths.key_parts(root)[1:], ""])
    for file in sorted(files):
        folder, name = posixpath.split(file)
        if not rules.is_table(name):
            (ending,) = rules.endings(in_archive=False)
            by_stem[file[: -len(ending)]].append(file)
            continue
        tables.append(file)
        with errors.applied():
            for path, caption in _read_loose_table(root, file, rules.field, errors).items():
                key = posixpath.normpath(posixpath.join(top, folder, path)).removeprefix(top)
                listed[key].append(caption)
    if listed and not samples:
        logger.warning("A table of captions beside an archive is not read. Put it in the archive.")
        return CaptionSources()

    sidecars, from_tables = {}, {}
    if by_stem or listed:
        for key in samples:
            # `a.jpg` takes `a.txt`, or `a.jpg.txt`.
            if found := by_stem.get(key.rpartition(".")[0], []) + by_stem.get(key, []):
                sidecars[key] = found
            if key in listed:
                from_tables[key] = listed.pop(key)
    # A table above a split also names the other splits' files, which have kept their whole paths.
    _warn_of_strays([key for key in listed if not (key.startswith("/") and from_tables)])
    return CaptionSources(sidecars, from_tables, tables)


def _read_loose_table(
    root: SourcePath, file: str, field: str | None, errors: CaptionErrorPolicy
) -> dict[str, str]:
    while file.startswith("../"):
        root, file = root.parent, file.removeprefix("../")
    path = paths.join_key(root, file)
    try:
        with paths.open_seekable(path) as table:
            return MetadataTable(table, str(path), errors).read_captions(field)
    except OSError as error:
        raise read_failure(path, error) from error


class MemberCaptions:
    """This class pairs an archive's samples with the captions that lie anywhere in the archive.

    A caption may precede its sample, so captions are buffered until the archive ends. If the buffer
    fills, the rest are left for a second pass, which reads only those that have a sample.
    """

    def __init__(self, rules: CaptionRules) -> None:
        self._rules = rules
        self._errors = CaptionErrorPolicy(rules.are_needed)
        self._endings = rules.endings(in_archive=True)
        # Errors are deferred until a sample needs the sidecar, since it may be an unrelated README.
        self._by_stem_and_ending: dict[tuple[str, str], list[str | SourceError | None]] = {}
        self._from_tables: dict[str, list[str]] = defaultdict(list)
        self._held_characters = self._members_read = 0
        self._needs_second_pass = False
        self.by_key: dict[str, str | None] = {}

    def may_be_in(self, name: str) -> bool:
        return name.lower().endswith(self._endings) or self._rules.is_table(name)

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
            stems = {stem for key in keys for stem in _stems_of(key)}
            for key, member in islice(second_pass, self._members_read, None):
                if self._is_table(key) or self._split_ending(key)[0] in stems:
                    self._read(key, member, keys.__contains__)
        self._members_read, self._needs_second_pass = 0, False
        sample_stems = {key.rpartition(".")[0] for key in keys}
        for key in keys:
            with self._errors.applied():
                beside = (self._beside(key, ending, sample_stems) for ending in self._endings)
                first = next(filter(None, beside), None)
                self.by_key[key] = agreed_caption(key, [first, *self._from_tables.get(key, ())])
        _warn_of_strays([key for key in self._from_tables if key not in keys])

    def _read(self, key: str, member: Member, is_sample: Callable[[str], bool]) -> None:
        if self._is_table(key):
            with self._errors.applied():
                self._read_table(key, member, is_sample)
            return
        result: str | SourceError | None
        try:
            result = parsing.read_sidecar(
                lambda: b"".join(_chunks(key, member)), member.size, key, self._rules.field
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
            table = MetadataTable(file, key, self._errors)
            captions = table.read_captions(self._rules.field, lambda path: is_sample(key_of(path)))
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
        for number, stem in enumerate(_stems_of(key)):
            if number < 2 or not (results or stem in sample_stems):
                results += self._by_stem_and_ending.get((stem, ending), ())
        for result in results:
            if isinstance(result, SourceError):
                raise result
        return agreed_caption(key, (result for result in results if isinstance(result, str)))


def _stems_of(key: str) -> Iterator[str]:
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


def _warn_of_strays(keys: Sequence[str]) -> None:
    if keys:
        logger.warning("A caption table lists files that are not samples: %s.", abridge(keys, 3))
