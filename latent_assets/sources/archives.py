"""A shard in a tar or a zip: which members are samples, and what labels and captions them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import IO

from latent_assets.errors import SourceError, UnreadableError, abridge
from latent_assets.sources.archive_files import ArchiveFiles, deliver
from latent_assets.sources.contract import NO_LABEL, Sample
from latent_assets.sources.labels import DATASET_JSON, listed_labels, member_label
from latent_assets.sources.member_captions import MemberCaptions
from latent_assets.sources.members import Member
from latent_assets.sources.names import NUMBERED, Skipped, is_clutter_file, is_clutter_folder
from latent_assets.sources.origin import SourceContext
from latent_assets.sources.stamps import stamp_sample, total_size
from latent_assets.strictness import warn_or_refuse

logger = logging.getLogger(__name__)

_LABEL_MEMBERS = ("cls", "cls.txt", "cls.npy")
_MAX_LABEL_BYTES = 2**16
_SIDECAR_SUFFIXES = (".json", ".txt")


class Archives(ArchiveFiles):
    def __init__(
        self,
        members_of: Callable[[IO[bytes]], Iterator[Member]],
        origin: SourceContext,
        archives: Sequence[str],
    ) -> None:
        super().__init__(origin, archives)
        self._members_of = members_of
        self._captions = MemberCaptions(origin.rules.captions)
        named = origin.rules.members
        self._label_endings = [f".{n}" for n in ([named.label] if named.label else _LABEL_MEMBERS)]
        self._labels_by_stem: dict[str, int] = {}
        self._near_misses: list[str] = []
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
        skipped, position = Skipped(), 0
        stamp, size = stamp_sample(status), total_size(status)
        for number, (key, member, is_hidden) in enumerate(self._entries(archive, file)):
            name = key.rpartition("/")[2]
            if not is_hidden and self._holds_labels(name):
                self._take_labels(key, member)
                continue
            if not is_hidden and self._captions.may_be_in(name):
                self._captions.add(number, key, member, len(keys))
                continue
            if is_hidden or not self._is_sample(name):
                if not name.endswith(_SIDECAR_SUFFIXES):
                    skipped.add(name)
                continue
            if key in keys:
                raise SourceError(
                    f"{archive} holds {key.removeprefix(f'{archive}/')} twice. "
                    "Pack it again with one."
                )
            keys[key] = None
            read = partial(deliver, member.content())
            before, position = position, file.tell()
            yield Sample(key, read, (position - before) / (size or 1), stamp=stamp)
        if skipped:
            logger.info("Skipped in %s, being hidden or no samples: %s.", archive, skipped)
        if self._near_misses:
            warn_or_refuse(
                f"{abridge(self._near_misses, 3)} in {archive} are no samples, as a member's name "
                "starts at the first dot.",
                strict=self._rules.strict,
            )
        if (first := self._captions.first_put_off) is not None:
            self._captions.add_put_off(self._texts_from(first, archive, file), keys)
        self._captions.assign(keys)
        self._check_labelled(archive, list(keys))

    def _entries(self, archive: str, file: IO[bytes]) -> Iterator[tuple[str, Member, bool]]:
        """Yield each member that is no clutter, with its key and whether its folder is hidden."""
        file.seek(0)
        for member in self._members_of(file):
            *folders, name = member.name.split("/")
            folders = [folder for folder in folders if folder != "."]
            if not is_clutter_file(name):
                is_hidden = any(map(is_clutter_folder, folders))
                yield "/".join([archive, *folders, name]), member, is_hidden

    def _texts_from(
        self, first: int, archive: str, file: IO[bytes]
    ) -> Iterator[tuple[str, Member]]:
        """Go through the archive again, and yield the members that may hold captions."""
        for key, member, is_hidden in islice(self._entries(archive, file), first, None):
            name = key.rpartition("/")[2]
            if not is_hidden and not self._holds_labels(name) and self._captions.may_be_in(name):
                yield key, member

    def _is_sample(self, name: str) -> bool:
        if named := self._rules.members.sample:
            is_exact = name.lower().partition(".")[2] == named
            if not is_exact and name.lower().endswith(f".{named}"):
                self._near_misses.append(name)
            return is_exact
        return self._rules.content.includes(name)

    def _holds_labels(self, name: str) -> bool:
        return name == DATASET_JSON or name.lower().endswith(tuple(self._label_endings))

    def _take_labels(self, key: str, member: Member) -> None:
        folder, _, name = key.rpartition("/")
        label_map = self._rules.label_map
        ending = next((e for e in self._label_endings if name.lower().endswith(e)), None)
        if ending and member.size > _MAX_LABEL_BYTES:
            raise SourceError(
                f"{key} has {member.size:,} bytes, but the limit for a label is "
                f"{_MAX_LABEL_BYTES:,}. Pack it again with one number in it, or check `members`."
            )
        if isinstance(data := member.content(), UnreadableError):
            raise SourceError(f"cannot read the labels in {key}: {data}.")
        if not ending:
            listed = listed_labels(data, key, label_map)
            self._labels_by_key |= {f"{folder}/{path}": label for path, label in listed.items()}
            return
        label = member_label(data, key, label_map)
        if self._labels_by_stem.setdefault(key[: -len(ending)], label) != label:
            raise SourceError(f"{key} gives its sample a second label. Pack it again with one.")

    def _check_labelled(self, archive: str, keys: Sequence[str]) -> None:
        if not keys or self._labels_by_stem or self._labels_by_key:
            return
        if named := self._rules.members.label:
            raise SourceError(f"{archive} has no member that ends in .{named}. Check `members`.")
        is_numbered = NUMBERED.search(keys[0])
        if len({key.rpartition("/")[0] for key in keys}) > 1 and not is_numbered:
            doubt = f"The folders in {archive} give no labels. If they are classes, unpack it."
            warn_or_refuse(doubt, strict=self._rules.strict)
