"""This module reads a shard that is an archive, which is a file that holds many samples.

`tar` and `zip` yield the members, and this module classifies them as samples, labels or captions.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import IO

from latent_assets.errors import SourceError, SourceUnavailableError, UnreadableError, get_logger
from latent_assets.sources import file_types, members, repeats, stamps, videos
from latent_assets.sources.captions.pairing import MemberCaptions, stems_of
from latent_assets.sources.captions.parsing import (
    MAX_SIDECAR_BYTES,
    first_caption,
    further_captions,
)
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import NO_LABEL, Findings, Member, Sample, ShardSource
from latent_assets.sources.description import Doubt
from latent_assets.sources.labels import parsing, ranking
from latent_assets.sources.layout import rules
from latent_assets.sources.layout.archive_inventory import MemberInventory, Role
from latent_assets.sources.layout.inventory import Inventory, looking
from latent_assets.sources.layout.unread_captions import several_captions
from latent_assets.sources.paths import SourcePath, join_key, open_to_peek
from latent_assets.sources.stamps import Stamp
from latent_assets.sources.streams import chunks_of, spooled
from latent_assets.sources.tables.columns import read_labels
from latent_assets.sources.tables.formats import Table

logger = get_logger(__name__)

_LABEL_ENDINGS = (".cls", ".cls.txt", ".cls.npy")
_MAX_LABEL_BYTES = 2**16
_MEMBERS_PEEKED_AT = 5000


class ArchiveFiles(ABC):
    """This base class serves the shards whose files hold many samples, such as tar or Parquet."""

    def __init__(self, context: SourceContext, archives: Sequence[str]) -> None:
        self._context = context
        self._root = context.root
        self._options = context.rules
        self._archives = archives
        self._stamp_at_start: Stamp | None = None
        self._labels: dict[str, int] = {}
        self._captions: dict[str, str | None] = {}
        self._findings = Findings()
        self.skips_contents = False

    def stamp(self) -> Stamp:
        statuses = stamps.statuses_of(self._root, self._archives)
        annotations = self._options.as_stamped()
        for table in (self._context.label_table, self._context.caption_table):
            if table:
                annotations.append(table.digest)
        # The first release gave these archives no labels, so its tables of them are out of date.
        if any(members.is_class_archive(posixpath.basename(key)) for key in self._archives):
            annotations.append("named for its class")
        if beside := self._files_beside():
            annotations.append(
                stamps.stamp_files(beside, stamps.statuses_of(self._root, beside), "").digest
            )
        return stamps.stamp_files(self._archives, statuses, annotations)

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        # `stamp` is ignored, since a shard has only one archive and a fresh stamp is cheap.
        self._stamp_at_start = self.stamp()
        statuses = stamps.split_statuses(self._stamp_at_start.statuses)
        for archive, status in zip(self._archives, statuses, strict=True):
            with members.open_archive(join_key(self._root, archive)) as file:
                yield from self._read(archive, status, file)

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        now = self.stamp()
        if not self._stamp_at_start or now.digest != self._stamp_at_start.digest:
            return None
        return now if now.inodes == self._stamp_at_start.inodes else now.without_inodes()

    def label(self, key: str) -> int:
        return self._labels.get(key, NO_LABEL)

    def caption(self, key: str) -> str | None:
        return first_caption(self._captions.get(key))

    def findings(self) -> Findings:
        return self._findings

    @abstractmethod
    def peek(self) -> Inventory | None:
        """Return the inventory of the first archive's start, or None if that cannot be read."""

    @abstractmethod
    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        """Yield an open archive's samples and call `_finish`, or raise `BrokenArchiveError`."""

    def _files_beside(self) -> list[str]:
        """Return the other files that are read with the shard's own, such as a list of classes."""
        return []

    def _finish(
        self, inventory: Inventory, keys: Sequence[str], classes: Mapping[str, str] | None
    ) -> None:
        """Give the samples what the recipe's tables have for them, and apply the layout's rules.

        `classes` has the classes that the archive names. It is None if the samples have labels.
        """
        inventory.is_read = True
        ranked: dict[str, int] = {}
        if classes is not None:
            labels, ranked = ranking.assign_labels(self._context, keys, classes)
            self._labels |= labels
        if self._context.caption_table:
            self._captions |= self._context.caption_table.by_key(keys)
        if any(self.label(key) != NO_LABEL for key in keys):
            inventory.label_origin = inventory.label_origin or "the archive"
        if any(map(self.caption, keys)):
            inventory.caption_origin = inventory.caption_origin or "the archive"
        doubts = rules.as_warnings(rules.find_doubts([inventory]), self._options)
        self._captions |= repeats.folder_captions(self._context, keys, self._captions)
        self._findings = Findings(
            doubts,
            ranked,
            further_captions=further_captions(self._captions),
            repeats=repeats.repeats_of(self._context, keys),
        )


class MemberArchives(ArchiveFiles):
    """This shard is an archive of named members, as WebDataset's tars and edm2's zips are."""

    def __init__(
        self, read_members: members.MemberReader, context: SourceContext, archives: Sequence[str]
    ) -> None:
        super().__init__(context, archives)
        self._read_members = read_members
        options = self._options
        self._member_captions = MemberCaptions(
            options.captions, options.columns.key, options.key_filter
        )
        self._caption_endings = options.captions.endings(in_archive=True)
        named = options.members.label
        self._label_endings = (f".{named}",) if named else _LABEL_ENDINGS
        self._labels_by_stem: dict[str, int] = {}
        self._classes_by_path: dict[str, str] = {}
        """A table or a JSON member gives these classes, for a key or for a key's stem."""

    def peek(self) -> Inventory | None:
        archive, is_whole = self._archives[0], False
        inventory, sizes = MemberInventory(self._context, archive), {}
        with looking(), open_to_peek(join_key(self._root, archive)) as file:
            found = self._members(archive, file, inventory)
            for key, member, role in islice(found, _MEMBERS_PEEKED_AT):
                inventory.add(key, member, role)
                if role == "sample":
                    sizes[key] = member.size
            is_whole = next(found, None) is None
        seen = inventory.finish(sizes, is_whole)
        seen.sizes = sizes
        return seen

    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        keys: dict[str, None] = {}
        inventory, position = MemberInventory(self._context, archive), 0
        path = join_key(self._root, archive)
        stamp, size = stamps.stamp_sample(status), stamps.total_size(status) or 1
        for key, member, role in self._members(archive, file, inventory):
            if role != "sample":
                self._read_annotation(
                    key, inventory.add(key, member, role), role, len(keys), inventory
                )
                continue
            if key in keys:
                name = key.removeprefix(f"{archive}/")
                raise SourceError(f"{archive} holds {name} twice. Pack it again with one.")
            keys[key] = None
            content, end = self._content_of(key, member, path, status), file.tell()
            if isinstance(content, videos.StoredVideo) and not content.temporary_file:
                end = content.extent.start + content.extent.size
            before, position = position, max(position, end)
            yield videos.sample_with(content, key, (position - before) / size, stamp)
        if inventory.others.counts:
            skipped = inventory.others
            logger.info("Skipped in %s, as they are hidden or not samples: %s.", archive, skipped)
        again = (
            (k, m)
            for k, m, role in self._members(archive, file, inventory)
            if self._has_captions(k, role)
        )
        self._member_captions.assign(keys, again)
        self._captions = self._member_captions.by_key
        if first_list := self._member_captions.errors.first_list:
            inventory.noted["several-captions"] = several_captions(first_list)
        self._finish(
            inventory.finish(keys, is_whole=True), list(keys), self._classes(archive, list(keys))
        )

    def _content_of(
        self, key: str, member: Member, archive: SourcePath, status: bytes
    ) -> videos.Content:
        if self.skips_contents:
            return b""
        if self._options.is_video(key):
            return videos.hold_member(member, archive, status)
        return member.bytes_or_error()

    def _members(
        self, archive: str, file: IO[bytes], inventory: MemberInventory
    ) -> Iterator[tuple[str, Member, Role]]:
        """Go through the archive from its start, and yield each member with its key and role."""
        file.seek(0)
        opens_inner = partial(self._opens_inner, archive)
        for member in members.named_members(self._read_members(file), opens_inner):
            key, (*folders, name) = f"{archive}/{member.name}", member.name.split("/")
            is_hidden = any(map(file_types.is_clutter_folder, folders))
            role = "other" if is_hidden else self._role_of(name)
            if role == "sample":
                is_taken = self._options.key_filter.takes(key)
                if not is_taken:
                    inventory.outside_the_split.note(key, self._options.key_filter)
            else:
                is_archive = name.lower().endswith(members.ARCHIVE_SUFFIXES)
                is_taken = self._options.key_filter.may_concern_samples(
                    f"{key}/" if is_archive else key
                )
            if is_taken and not repeats.is_switched_off(self._context, key):
                yield key, member, role

    def _opens_inner(self, archive: str, name: str) -> bool:
        opens = self._options.members.archives
        if opens is None:
            opens = members.is_class_archive(posixpath.basename(name))
        return opens and self._options.key_filter.may_concern_samples(f"{archive}/{name}/")

    def _role_of(self, name: str) -> Role:
        lowered = name.lower()
        if name == parsing.DATASET_JSON or lowered.endswith(self._label_endings):
            return "label"
        if lowered in file_types.METADATA_TABLES or self._options.captions.is_table(name):
            return "table"
        if lowered.endswith(self._caption_endings):
            return "caption"
        if not (named := self._options.members.sample):
            return "sample" if self._options.content.includes(name) else "other"
        if lowered.partition(".")[2] == named:
            return "sample"
        return "near miss" if lowered.endswith(f".{named}") else "other"

    def _has_captions(self, key: str, role: Role) -> bool:
        is_table = role == "table" and self._options.captions.is_table(posixpath.basename(key))
        return is_table or role == "caption"

    def _read_annotation(
        self, key: str, member: Member, role: Role, samples_so_far: int, inventory: MemberInventory
    ) -> None:
        if role == "label":
            if self._options.finds_labels:
                self._add_labels(key, member)
            return
        with ExitStack() as stack:
            if self._may_name_classes(key, member, role):
                # A member can be read only once, and this one may hold captions too.
                try:
                    copy = stack.enter_context(spooled(member.chunks()))
                except UnreadableError as reason:
                    self._lose_labels(SourceError(f"cannot read {key}: {reason}."), inventory)
                    member = member._replace(read=partial(_failing_read, reason))
                else:
                    self._add_classes(key, copy, role, inventory)
                    copy.seek(0)
                    member = member._replace(read=partial(chunks_of, copy))
            if self._has_captions(key, role):
                self._member_captions.add(key, member, samples_so_far)

    def _may_name_classes(self, key: str, member: Member, role: Role) -> bool:
        if self._options.label_column and not self._context.label_table:
            is_record = key.lower().endswith(".json") and member.size <= MAX_SIDECAR_BYTES
            return is_record or role == "table"
        return role == "table" and self._options.finds_labels

    def _lose_labels(self, error: SourceError, inventory: MemberInventory) -> None:
        """Raise the error if the recipe names the labels' column, and else note a doubt."""
        if self._options.label_column or isinstance(error, SourceUnavailableError):
            raise error
        inventory.noted["unused-labels"] = Doubt(f"Labels are left out: {error}")

    def _add_classes(
        self, key: str, file: IO[bytes], role: Role, inventory: MemberInventory
    ) -> None:
        """Read the classes in a table such as `metadata.csv`, or in a sample's JSON member."""
        column = self._options.label_column
        if column and role != "table":
            if found := ranking.class_in_json(file.read(), key, column):
                self._classes_by_path[key.rpartition(".")[0]] = found
            return
        try:
            table = Table(file, key, self._options.columns.key, is_metadata=True)
            listed = read_labels(table, column, self._options.takes_classes_literally)
        except SourceError as error:
            self._lose_labels(error, inventory)
            return
        for path, name in listed.items():
            sample = posixpath.normpath(f"{posixpath.dirname(key)}/{path}")
            if self._classes_by_path.setdefault(sample, name) != name:
                raise SourceError(f"{key} gives {sample} a second label. Keep one.")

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
            label = parsing.parse_label_member(data, key, self._options.label_map)
            if self._labels_by_stem.setdefault(key[: -len(ending)], label) != label:
                raise SourceError(f"{key} gives its sample a second label. Pack it again with one.")
        else:
            listed = parsing.parse_dataset_json(data, key, self._options.label_map)
            folder = key.rpartition("/")[0]
            self._labels |= {f"{folder}/{path}": label for path, label in listed.items()}

    def _classes(self, archive: str, keys: Sequence[str]) -> dict[str, str] | None:
        """Label the samples that have label members. If none has, return the classes named."""
        options, classes = self._options, {}
        for key in keys if self._labels_by_stem or self._classes_by_path else ():
            # `a.b.jpg` takes `a.b.cls` if there is one, and else WebDataset's `a.cls`.
            stems = list(stems_of(key))
            if stem := next((s for s in stems[1:] if s in self._labels_by_stem), None):
                self._labels[key] = self._labels_by_stem[stem]
            if stem := next((s for s in stems if s in self._classes_by_path), None):
                classes[key] = self._classes_by_path[stem]
        if self._labels or self._labels_by_stem:
            return None
        if keys and options.finds_labels and options.members.label:
            raise SourceError(
                f"{archive} has no member that ends in .{options.members.label}. Check `members`."
            )
        if keys and options.label_column and not (classes or self._context.label_table):
            raise SourceError(
                f"{archive} has no table or JSON member with the column {options.label_column}. "
                "Check `labels` and `columns`."
            )
        return classes


def skip_contents(source: ShardSource) -> None:
    """Let an archive's further samples be empty, for a caller that wants only their keys."""
    if isinstance(source, ArchiveFiles):
        source.skips_contents = True


def _failing_read(reason: UnreadableError) -> Iterator[bytes]:
    raise reason
