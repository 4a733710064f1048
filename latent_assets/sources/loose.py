"""This module reads a shard of loose files, in which each sample is a file of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.remote import concurrently, is_url
from latent_assets.sources import repeats, stamps
from latent_assets.sources.captions.pairing import agreed_caption
from latent_assets.sources.captions.parsing import (
    CaptionErrorPolicy,
    first_caption,
    further_captions,
    read_sidecar,
)
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import (
    NO_LABEL,
    Findings,
    Sample,
    return_or_raise,
)
from latent_assets.sources.labels import ranking
from latent_assets.sources.labels.parsing import parse_label_member
from latent_assets.sources.layout import rules
from latent_assets.sources.layout.inventory import Inventory, by_folder
from latent_assets.sources.layout.unread_captions import several_captions
from latent_assets.sources.source_file import SourceFile
from latent_assets.sources.stamps import Stamp, stamp_sample, total_size, without_inodes

Statuses = Mapping[str | tuple[str, str], bytes]
"""A file's status is found by its key, and a partner's by its input's name and its path."""


class LooseFiles:
    """In this shard, each sample is a file, and a sidecar file may hold its caption.

    Stamping calls `stat` on each file once, and reading the file then confirms that status.
    """

    def __init__(self, context: SourceContext, keys: Sequence[str]) -> None:
        self._context = context
        self._folder = str(context.root)
        self._keys = keys
        self._sidecars = [file for key in keys for file in context.captions.sidecars.get(key, ())]
        if context.label_files:
            label_files = filter(None, map(context.label_files.get, keys))
            self._sidecars = list(dict.fromkeys([*self._sidecars, *label_files]))
        self._files = [*keys, *self._sidecars]
        """The stamp has the status of each of these files, in this order."""
        self._partners = {
            name: [files.by_key[key] for key in keys if key in files.by_key]
            for name, files in sorted(context.partner_files.items())
        }
        """The statuses of these files, by the names of their inputs, follow in the stamp."""
        self._stamp_at_start: Stamp | None = None
        self._statuses: Statuses = {}
        self._sidecars_seen: dict[str, str] = {}
        self._caption_errors = CaptionErrorPolicy(context.rules.captions.are_needed)
        self._captions: dict[str, str | None] = {}
        self._labels_in_files = ranking.Labels({}, {})

    def stamp(self) -> Stamp:
        statuses = stamps.statuses_of(self._context.root, self._files)
        boundary = len(self._keys) * len(stamps.NO_STATUS)
        in_tables, options = self._context.captions.listed, self._context.rules
        listed = {key: in_tables[key] for key in self._keys if key in in_tables}
        annotations: object = self._context.classes.labels(self._keys)
        if self._sidecars or listed:
            sidecars = stamps.stamp_files(self._sidecars, statuses[boundary:], "")
            annotations = [annotations, listed, options.captions.as_stamped(), sidecars.digest]
        if self._context.label_files:
            annotations = [annotations, options.as_stamped()]
        if options.repeats:
            words = repeats.folder_captions(self._context, self._keys, {})
            annotations = [annotations, repeats.repeats_of(self._context, self._keys), words]
        for name, paths in self._partners.items():
            files = self._context.partner_files[name]
            of_partners = stamps.statuses_of(files.root, paths)
            problems = {key: files.problems[key] for key in self._keys if key in files.problems}
            annotations = [
                annotations,
                name,
                stamps.stamp_files(paths, of_partners, problems).digest,
            ]
            statuses += of_partners
        stamp = stamps.stamp_files(self._keys, statuses[:boundary], annotations)
        return stamp._replace(statuses=statuses, inodes=stamps.digest_inodes(statuses))

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        self._stamp_at_start = stamp or self.stamp()
        self._statuses = self._statuses_by_file(self._stamp_at_start)
        # The captions come first, so that a faulty one fails the shard before it is encoded.
        map_keys = concurrently if is_url(self._folder) else map
        if self._context.label_files:
            found = zip(self._keys, map_keys(self._read_class, self._keys), strict=True)
            classes = {key: name for key, name in found if name}
            if self._context.rules.label_column:
                self._labels_in_files = ranking.assign_labels(self._context, self._keys, classes)
            else:
                self._labels_in_files = ranking.Labels({k: int(n) for k, n in classes.items()}, {})
        if self._context.captions.sidecars or self._context.captions.listed:
            captions = map_keys(self._read_caption, self._keys)
            self._captions = dict(zip(self._keys, captions, strict=True))
        self._captions |= repeats.folder_captions(self._context, self._keys, self._captions)
        roots = [self._folder, *(str(each.root) for each in self._context.partner_files.values())]
        yield from self._samples(is_remote=any(map(is_url, roots)))

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        seen = {**seen, **self._sidecars_seen}
        if self._stamp_at_start and self._sample_stamps(self._stamp_at_start, seen) == seen:
            return self._stamp_at_start
        # A file may have changed after the first stamp but before it was read, which is harmless.
        now = self.stamp()
        if (found := self._sample_stamps(now, seen)) == seen:
            return now
        is_steady = all(without_inodes(found[key]) == without_inodes(seen[key]) for key in seen)
        return now.without_inodes() if is_steady else None

    def label(self, key: str) -> int:
        if self._context.label_files:
            return self._labels_in_files.by_key.get(key, NO_LABEL)
        return self._context.classes.label(key)

    def caption(self, key: str) -> str | None:
        return first_caption(self._captions.get(key))

    def findings(self) -> Findings:
        """Hold all of the shard's names against the rules, of which the listing saw only some."""
        inventory = Inventory(self._context, by_folder(self._keys), is_read=True)
        if first_list := self._caption_errors.first_list:
            inventory.noted["several-captions"] = several_captions(first_list)
        doubts = rules.find_doubts([inventory], only=rules.FINDERS_FOR_LOOSE_SHARDS)
        return Findings(
            rules.as_warnings(doubts, self._context.rules),
            self._labels_in_files.ranked,
            further_captions=further_captions(self._captions),
            repeats=repeats.repeats_of(self._context, self._keys),
        )

    def _samples(self, is_remote: bool) -> Iterator[Sample]:
        total = total_size(b"".join([self._statuses[key] for key in self._keys])) or 1
        for key in self._keys:
            file = self._source_file(key)
            share, stamp = total_size(file.status) / total, self._sample_stamp(key, self._statuses)
            partners = {name: self._partner_reader(name, key) for name in self._partners}
            opener = file.open if self._context.rules.is_video(key) else None
            yield Sample(key, file, share, None, stamp, is_remote, partners, opener)

    def _partner_reader(self, name: str, key: str) -> Callable[[], bytes]:
        files = self._context.partner_files[name]
        if path := files.by_key.get(key):
            return SourceFile.below(files.root, path, self._statuses[name, path])
        problem = files.problems.get(key, "the sample is no longer in the source")
        return partial(return_or_raise, UnreadableError(problem))

    def _source_file(self, name: str) -> SourceFile:
        return SourceFile.below(self._context.root, name, self._statuses[name])

    def _sample_stamp(self, key: str, statuses: Statuses) -> str:
        found = statuses[key]
        for name in self._partners:
            if path := self._context.partner_files[name].by_key.get(key):
                found += statuses[name, path]
        return stamp_sample(found)

    def _sample_stamps(self, stamp: Stamp, keys: Iterable[str]) -> dict[str, str]:
        statuses = self._statuses_by_file(stamp)
        return {key: self._sample_stamp(key, statuses) for key in keys}

    def _statuses_by_file(self, stamp: Stamp) -> Statuses:
        files: list[str | tuple[str, str]] = [*self._files]
        files += [(name, path) for name, paths in self._partners.items() for path in paths]
        return dict(zip(files, stamps.split_statuses(stamp.statuses), strict=True))

    def _read_caption(self, key: str) -> str | None:
        with self._caption_errors.applied():
            beside = map(self._read_sidecar, self._context.captions.sidecars.get(key, ()))
            return agreed_caption(key, [*self._context.captions.listed.get(key, ()), *beside])
        return None

    def _read_sidecar(self, name: str) -> str | None:
        file = self._source_file(name)
        try:
            return read_sidecar(
                file, total_size(file.status), file.path, self._context.rules.captions
            )
        except UnreadableError as reason:
            raise SourceError(f"cannot read the caption {file.path}: {reason}.") from None
        finally:
            self._sidecars_seen[name] = stamp_sample(file.status)

    def _read_class(self, key: str) -> str | None:
        """Return the class in a sample's JSON file, or the number in its `members.label` file."""
        if not (name := self._context.label_files.get(key)):
            return None
        file = self._source_file(name)
        options = self._context.rules
        try:
            if options.label_column:
                return ranking.class_in_json(file(), file.path, options.label_column)
            return str(parse_label_member(file(), file.path, options.label_map))
        except UnreadableError as reason:
            raise SourceError(f"cannot read the label in {file.path}: {reason}.") from None
        finally:
            self._sidecars_seen[name] = stamp_sample(file.status)
