"""This module reads a shard of a dataset's items, each of which is planned like a loose file."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from latent_assets.errors import SourceError
from latent_assets.hashing import digest_json
from latent_assets.sources.captions.parsing import (
    CaptionErrorPolicy,
    first_caption,
    further_captions,
)
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import NO_LABEL, Findings, Sample, return_or_raise
from latent_assets.sources.labels import ranking
from latent_assets.sources.layout import rules
from latent_assets.sources.layout.unread_captions import several_captions
from latent_assets.sources.stamps import Stamp


class DatasetItems:
    """In this shard, each sample is an item of the dataset that the source's factory builds."""

    def __init__(self, context: SourceContext, keys: Sequence[str]) -> None:
        self._context, self._dataset = context, context.dataset
        self._keys = keys
        self._caption_errors = CaptionErrorPolicy(context.rules.captions.are_needed)
        self._captions: dict[str, str | None] = {}
        self._labels = ranking.Labels({}, {})

    def stamp(self) -> Stamp:
        # A shard is left without a dataset if the recipe's source has become a folder.
        if not (self._dataset and self._keys):
            return Stamp(digest_json([]), 0)
        context, summary = self._context, self._dataset.summary
        items = [(key, self._dataset.stamp_of(key)) for key in self._keys]
        tables = [table and table.digest for table in (context.label_table, context.caption_table)]
        digest = digest_json([items, context.rules.as_stamped(), tables, summary.class_names])
        return Stamp(digest, len(items) * summary.item_bytes)

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        if not self._dataset:
            return
        classes = {}
        for key, item in zip(self._keys, self._dataset.read(self._keys), strict=True):
            if item.label is not None:
                classes[key] = item.label
            if isinstance(item.caption, SourceError):
                self._caption_errors.warn_or_raise(item.caption)
            else:
                self._captions[key] = item.caption
            # The item is read anyway, so its own digest tells best whether it needs decoding.
            read = partial(return_or_raise, item.file)
            yield Sample(key, read, 1 / len(self._keys), stamp=item.digest())
        self._labels = ranking.assign_labels(self._context, self._keys, classes)
        if self._context.caption_table:
            self._captions |= self._context.caption_table.by_key(self._keys)

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        return self.stamp()

    def label(self, key: str) -> int:
        return self._labels.by_key.get(key, NO_LABEL)

    def caption(self, key: str) -> str | None:
        return first_caption(self._captions.get(key))

    def findings(self) -> Findings:
        options, doubts = self._context.rules, {}
        if first_list := self._caption_errors.first_list:
            doubts = rules.as_warnings({"several-captions": several_captions(first_list)}, options)
        names = self._dataset.summary.class_names if self._dataset and self._keys else []
        is_renumbered = options.label_map or self._labels.ranked
        return Findings(
            doubts,
            self._labels.ranked,
            [] if is_renumbered else names,
            further_captions(self._captions),
        )
