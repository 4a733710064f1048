"""A shard of loose files."""

from collections.abc import Iterator, Mapping, Sequence

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.remote import concurrently, is_url
from latent_assets.sources.caption_rules import Doubts
from latent_assets.sources.captions import agreed, caption_in_file, check_caption_file
from latent_assets.sources.contract import Sample
from latent_assets.sources.origin import SourceContext
from latent_assets.sources.separate_files import SeparateFiles
from latent_assets.sources.stamps import (
    NO_STATUS,
    Stamp,
    digest_inodes,
    stamp_files,
    stamp_sample,
    total_size,
)


class LooseFiles(SeparateFiles):
    def __init__(self, origin: SourceContext, keys: Sequence[str]) -> None:
        self._keys = keys
        self._classes = origin.classes
        self._sources = origin.captions
        self._rules = origin.rules.captions
        self._doubts = Doubts(self._rules)
        self._captions: dict[str, str | None] = {}
        self._sidecars = [file for key in keys for file in self._sources.sidecars.get(key, ())]
        self._sidecars_seen: dict[str, str] = {}
        super().__init__(origin.root, [*keys, *self._sidecars])

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        return super().stamp_as_read({**seen, **self._sidecars_seen})

    def label(self, key: str) -> int:
        return self._classes.label(key)

    def caption(self, key: str) -> str | None:
        return self._captions.get(key)

    def _stamp_of(self, statuses: bytes) -> Stamp:
        boundary = len(self._keys) * len(NO_STATUS)
        listed = {key: text for key in self._keys if (text := self._sources.listed.get(key))}
        labelling: object = self._classes.labels(self._keys)
        if self._sidecars or listed:
            sidecars = stamp_files(self._sidecars, statuses[boundary:], "")
            labelling = [labelling, listed, self._rules.as_stamped(), sidecars.digest]
        of_samples = stamp_files(self._keys, statuses[:boundary], labelling)
        return of_samples._replace(statuses=statuses, inodes=digest_inodes(statuses))

    def _samples(self) -> Iterator[Sample]:
        is_remote = is_url(self._folder)
        # First, so that one that cannot be used fails the shard before it is encoded.
        if self._sources.sidecars or self._sources.listed:
            captions = (concurrently if is_remote else map)(self._read_caption, self._keys)
            self._captions = dict(zip(self._keys, captions, strict=True))
        total = total_size(b"".join([self._statuses[key] for key in self._keys])) or 1
        for key in self._keys:
            file = self._file(key)
            share, stamp = total_size(file.status) / total, stamp_sample(file.status)
            yield Sample(key, file, share, stamp=stamp, is_remote=is_remote)

    def _read_caption(self, key: str) -> str | None:
        with self._doubts.judged():
            beside = map(self._caption_in, self._sources.sidecars.get(key, ()))
            return agreed(key, [*self._sources.listed.get(key, ()), *beside])
        return None

    def _caption_in(self, name: str) -> str | None:
        file = self._file(name)
        try:
            check_caption_file(total_size(file.status), file.path)
            return caption_in_file(file(), file.path, self._rules.field)
        except UnreadableError as reason:
            raise SourceError(f"cannot read the caption {file.path}: {reason}.") from None
        finally:
            self._sidecars_seen[name] = stamp_sample(file.status)
