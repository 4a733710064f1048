"""This module reads a shard that is an archive, which is a file that holds many samples.

`tar` and `zip` yield the members, and this module classifies them as samples, labels or captions.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO, Literal

from latent_assets.errors import SourceError, UnreadableError, abridge, get_logger
from latent_assets.sources import contract, file_types, labels, stamps
from latent_assets.sources.captions.pairing import MemberCaptions
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import NO_LABEL, BrokenArchiveError, Member, Sample
from latent_assets.sources.paths import join_key, open_seekable
from latent_assets.sources.stamps import Stamp
from latent_assets.strictness import warn_or_refuse

logger = get_logger(__name__)

_LABEL_ENDINGS = (".cls", ".cls.txt", ".cls.npy")
_MAX_LABEL_BYTES = 2**16
_SIDECAR_ENDINGS = (".json", ".txt")

_Role = Literal["sample", "label", "caption", "near miss", "other"]
"""A near miss ends in `members.sample`, but has more than that after its first dot."""


class ArchiveFiles(ABC):
    """This base class serves the shards whose files hold many samples: tar, zip and Parquet."""

    def __init__(self, context: SourceContext, archives: Sequence[str]) -> None:
        self._root = context.root
        self._options = context.rules
        self._archives = archives
        self._stamp_at_start: Stamp | None = None

    def stamp(self) -> Stamp:
        statuses = stamps.statuses_of(self._root, self._archives)
        return stamps.stamp_files(self._archives, statuses, self._options.as_stamped())

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        # `stamp` is ignored, since a shard has only one archive and a fresh stamp is cheap.
        self._stamp_at_start = self.stamp()
        statuses = stamps.split_statuses(self._stamp_at_start.statuses)
        for archive, status in zip(self._archives, statuses, strict=True):
            path = join_key(self._root, archive)
            try:
                with open_seekable(path) as file:
                    yield from self._read(archive, status, file)
            except BrokenArchiveError as error:
                raise SourceError(
                    f"{path} is cut short or damaged ({error}). Replace it or remove it."
                ) from error
            except OSError as error:
                raise contract.read_failure(path, error) from error

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        now = self.stamp()
        if not self._stamp_at_start or now.digest != self._stamp_at_start.digest:
            return None
        return now if now.inodes == self._stamp_at_start.inodes else now.without_inodes()

    @abstractmethod
    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        """Yield the samples of one open archive, or raise `BrokenArchiveError`."""


class MemberArchives(ArchiveFiles):
    """This shard is an archive of named members, as WebDataset's tars and edm2's zips are."""

    def __init__(
        self,
        read_members: Callable[[IO[bytes]], Iterator[Member]],
        context: SourceContext,
        archives: Sequence[str],
    ) -> None:
        super().__init__(context, archives)
        self._read_members = read_members
        self._captions = MemberCaptions(self._options.captions)
        named = self._options.members.label
        self._label_endings = (f".{named}",) if named else _LABEL_ENDINGS
        self._labels_by_stem: dict[str, int] = {}
        self._labels_by_key: dict[str, int] = {}

    def label(self, key: str) -> int:
        # `a.b.jpg` takes `a.b.cls` if there is one, and else WebDataset's `a.cls`.
        folder, _, stem = key.rpartition("/")
        while stem := stem.rpartition(".")[0]:
            if (label := self._labels_by_stem.get(f"{folder}/{stem}")) is not None:
                return label
        return self._labels_by_key.get(key, NO_LABEL)

    def caption(self, key: str) -> str | None:
        return self._captions.by_key.get(key)

    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        keys: dict[str, None] = {}
        skipped, near_misses, position = file_types.SkippedFiles(), [], 0
        stamp, size = stamps.stamp_sample(status), stamps.total_size(status) or 1
        for key, member, role in self._members(archive, file):
            if role == "sample":
                if key in keys:
                    name = key.removeprefix(f"{archive}/")
                    raise SourceError(f"{archive} holds {name} twice. Pack it again with one.")
                keys[key] = None
                read = partial(contract.return_or_raise, member.bytes_or_error())
                before, position = position, file.tell()
                yield Sample(key, read, (position - before) / size, stamp=stamp)
            elif role == "label":
                self._add_labels(key, member)
            elif role == "caption":
                self._captions.add(key, member, len(keys))
            elif not key.endswith(_SIDECAR_ENDINGS):
                skipped.add(key)
            if role == "near miss":
                near_misses.append(posixpath.basename(key))
        if skipped:
            logger.info("Skipped in %s, as they are hidden or not samples: %s.", archive, skipped)
        if near_misses:
            warn_or_refuse(
                f"{abridge(near_misses, 3)} in {archive} are no samples, as a member's name "
                "starts at the first dot.",
                strict=self._options.strict,
            )
        again = self._members(archive, file)
        self._captions.assign(keys, ((k, member) for k, member, role in again if role == "caption"))
        self._check_labelled(archive, list(keys))

    def _members(self, archive: str, file: IO[bytes]) -> Iterator[tuple[str, Member, _Role]]:
        """Go through the archive from its start, and yield each member with its key and role."""
        file.seek(0)
        for member in self._read_members(file):
            *folders, name = member.name.split("/")
            folders = [folder for folder in folders if folder != "."]
            if not file_types.is_clutter_file(name):
                is_hidden = any(map(file_types.is_clutter_folder, folders))
                role = "other" if is_hidden else self._role_of(name)
                yield "/".join([archive, *folders, name]), member, role

    def _role_of(self, name: str) -> _Role:
        if name == labels.DATASET_JSON or name.lower().endswith(self._label_endings):
            return "label"
        if self._captions.may_be_in(name):
            return "caption"
        if not (named := self._options.members.sample):
            return "sample" if self._options.content.includes(name) else "other"
        if name.lower().partition(".")[2] == named:
            return "sample"
        return "near miss" if name.lower().endswith(f".{named}") else "other"

    def _add_labels(self, key: str, member: Member) -> None:
        """Read a sample's label member, or a `dataset.json` with the labels of a whole folder."""
        ending = next((each for each in self._label_endings if key.lower().endswith(each)), None)
        if ending and member.size > _MAX_LABEL_BYTES:
            raise SourceError(
                f"{key} has {member.size:,} bytes, but the limit for a label is "
                f"{_MAX_LABEL_BYTES:,}. Pack it again with one number in it, or check `members`."
            )
        if isinstance(data := member.bytes_or_error(), UnreadableError):
            raise SourceError(f"cannot read the labels in {key}: {data}.")
        if ending:
            label = labels.parse_label_member(data, key, self._options.label_map)
            if self._labels_by_stem.setdefault(key[: -len(ending)], label) != label:
                raise SourceError(f"{key} gives its sample a second label. Pack it again with one.")
        else:
            listed = labels.parse_dataset_json(data, key, self._options.label_map)
            folder = key.rpartition("/")[0]
            self._labels_by_key |= {f"{folder}/{path}": label for path, label in listed.items()}

    def _check_labelled(self, archive: str, keys: Sequence[str]) -> None:
        """Report an archive without labels, if the recipe or its folders suggest it has some."""
        if not keys or self._labels_by_stem or self._labels_by_key:
            return
        if named := self._options.members.label:
            raise SourceError(f"{archive} has no member that ends in .{named}. Check `members`.")
        is_numbered = file_types.NUMBERED_FILE.search(keys[0])
        if len({key.rpartition("/")[0] for key in keys}) > 1 and not is_numbered:
            doubt = f"The folders in {archive} give no labels. If they are classes, unpack it."
            warn_or_refuse(doubt, strict=self._options.strict)
