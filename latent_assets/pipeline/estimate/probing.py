"""This module finds out what shards hold, from their sample tables or from a few of their files.

An archive's row count, the clips of videos, the images' buckets and the captions are known only
after a full read. So a few samples of a few shards are probed, and the rest is extrapolated. No
probe decodes more of a video than its first frame.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Self

from latent_assets.errors import SourceError
from latent_assets.media.loading import DecodeRequest
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.row_counts import CropShape, RowCounts
from latent_assets.pipeline.shard_state import WriteTask, current_table
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.sources import KINDS, Sample, ShardSource, findings_of
from latent_assets.store import SampleTable

CAPTIONS_MEASURED = 1024

_SHARDS_PROBED = 8
_SAMPLES_COUNTED = 256
_SOUNDS_DECODED = 4
_IMAGES_DECODED_IN_ALL = 512
_VIDEOS_PROBED_IN_ALL, _VIDEOS_PROBED_BRIEFLY = 256, 4
_BYTES_OF_VIDEOS_PROBED = 2**31
_MAX_BYTES_READ_FOR_CAPTIONS = 2**31
_MIN_CAPTIONS_OF_A_SHARD = 16


class ShardContents(NamedTuple):
    counts: RowCounts
    captions: Sequence[str] = ()
    """These are some of the captions, for judging their lengths. A missing one is empty."""

    @classmethod
    def of(cls, table: SampleTable, prepared: PreparedRecipe) -> Self:
        rows = table.text_rows if prepared.recipe.text else ()
        captions = [row.caption for row in rows if row.sample is not None]
        kept = max(CAPTIONS_MEASURED // len(prepared.shards), _MIN_CAPTIONS_OF_A_SHARD)
        return cls(RowCounts.of(table), [captions[n] for n in spread(len(captions), kept)])


class Probe:
    """A probe finds the contents of the tasks' shards, as far as their sizes depend on them.

    A `thorough` probe is for `plan`. A run must start quickly, so its probe looks at fewer videos,
    decodes no image, and reads captions only if a sample may have several.

    Attributes:
        contents: The contents of each shard that was read, probed or extrapolated.
        broken: The error of each shard that failed when it was probed.
        rejects: The reason for each probed file that gives no row.
        files_probed: How many files were looked into.
        has_seen_all: Whether no count is extrapolated.
    """

    def __init__(
        self,
        prepared: PreparedRecipe,
        tasks: Sequence[WriteTask],
        pool: DecodePool,
        thorough: bool,
        known: Mapping[str, ShardContents] = {},
    ) -> None:
        """`known` has the contents of the shards that a dry run has read."""
        self._prepared, self._pool, self._is_thorough = prepared, pool, thorough
        self.contents = dict(known)
        self.broken: dict[str, SourceError] = {}
        self.rejects: dict[str, str] = {}
        self.files_probed = 0
        recipe, producers = prepared.recipe, {p for task in tasks for p in task.producers}
        self._bucketed = recipe.inputs_with_buckets
        self._needs_steps = any(producer.follows_sample_length for producer in producers)
        self._needs_shapes = bool(recipe.video or (thorough and self._bucketed))
        has_text = any(producer.reads_captions for producer in producers)
        has_several = recipe.keeps_all_captions
        self._needs_captions = has_text and has_several
        if thorough:
            self._needs_captions = has_text or has_several or bool(recipe.repeats)

        # Only the task of a shard that has been read says which rows its columns carry over.
        read = [task for task in tasks if task.carried and task.shard not in known]
        for task in read if thorough or recipe.video else ():
            if table := current_table(prepared, task.shard, task.stamp):
                self.contents[task.shard] = ShardContents.of(table.record, prepared)
        unknown = list(filter(self._is_unknown, tasks))
        most = _VIDEOS_PROBED_BRIEFLY if recipe.video and not thorough else _SHARDS_PROBED
        chosen = unknown[:: math.ceil(len(unknown) / most) or 1]
        self.has_seen_all = len(chosen) == len(unknown)
        self._extrapolate(unknown, self._probe_shards(chosen))

    def _is_unknown(self, task: WriteTask) -> bool:
        if task.rows is None or self._needs_steps:
            return task.rows != 0
        return bool(task.rows and not task.carried and (self._needs_shapes or self._needs_captions))

    def _probe_shards(self, tasks: Sequence[WriteTask]) -> dict[WriteTask, ShardContents]:
        probed, bytes_left = {}, _MAX_BYTES_READ_FOR_CAPTIONS
        for task in tasks:
            reads_captions = self._needs_captions
            if reads_captions and self._is_read_in_order(task):
                # An archive's captions are known only at its end.
                reads_captions = task.stamp.source_bytes <= bytes_left
                bytes_left -= task.stamp.source_bytes if reads_captions else 0
                self.has_seen_all &= reads_captions
            try:
                probed[task] = self._probe(task, len(tasks), reads_captions)
            except SourceError as error:
                self.broken[task.shard], self.has_seen_all = error, False
        return probed

    def _extrapolate(
        self, tasks: Sequence[WriteTask], probed: Mapping[WriteTask, ShardContents]
    ) -> None:
        """Give the shards that were not probed the others' average, by their files or bytes."""
        by_files = not self._grows_with_bytes and not any(map(self._is_archive, tasks))

        def size_of(task: WriteTask) -> int:
            files = self._prepared.shards[task.shard].files
            return len(files) if by_files else task.stamp.source_bytes

        seen, captioned = RowCounts(), RowCounts()
        for counts, captions in probed.values():
            seen.add(counts)
            if captions:
                captioned.add(counts)
        size_seen = sum(map(size_of, probed)) or 1
        for task in tasks:
            found = probed.get(task) or ShardContents(seen.scaled(size_of(task) / size_seen))
            if captioned.rows and not found.captions:
                share = found.counts.rows / captioned.rows
                found.counts.further_captions = share * captioned.further_captions
                found.counts.extra_repeats = share * captioned.extra_repeats
            self.contents[task.shard] = found

    def _probe(self, task: WriteTask, shards_probed: int, reads_captions: bool) -> ShardContents:
        """Extrapolate a shard's contents from some of its samples."""
        prepared, planned = self._prepared, self._prepared.shards[task.shard]
        count, size = self._samples_to_probe(shards_probed), task.stamp.source_bytes or 1
        most = _BYTES_OF_VIDEOS_PROBED / shards_probed / size if prepared.recipe.video else math.inf
        if self._is_read_in_order(task):
            source, shares = prepared.source(task.shard), list[float]()
            samples = source.samples()
            counts, keys = self._count(_noting_shares(islice(samples, count), shares, most))
            share = 1.0 if next(samples, None) is None else sum(shares)
        else:
            # Neighbouring files are often alike, so loose ones are taken from all over the shard.
            count = min(count, math.ceil(min(most, 1) * len(planned.files)))
            files = [planned.files[number] for number in spread(len(planned.files), count)]
            source = KINDS[planned.kind].open(prepared.origin, files)
            samples = source.samples()
            counts, keys = self._count(samples)
            share = len(files) / len(planned.files)
            if share < 1 and self._grows_with_bytes:
                share = source.stamp().source_bytes / size
        captions = []
        if reads_captions:
            deque(samples, maxlen=0)
            captions = _count_captions(source, keys, counts)
        self.has_seen_all &= share == 1
        return ShardContents(counts.scaled(1 / (share or 1)), captions)

    def _count(self, samples: Iterable[Sample]) -> tuple[RowCounts, list[str]]:
        """Count the samples' rows, and return the key of each row's file too."""
        prepared, counts = self._prepared, RowCounts()
        if not (self._needs_shapes or self._needs_steps):
            keys = [sample.key for sample in samples]
            return RowCounts(len(keys), len(keys)), keys
        keys, moments, rejected = [], prepared.moments, 0
        for loaded in self._pool.load(DecodeRequest(s, without_pixels=True) for s in samples):
            if loaded.rejection:
                self.rejects[loaded.key] = loaded.rejection
                rejected += 1
                continue
            keys.append(loaded.key)
            if moments:
                counts.steps += prepared.modality.latent_steps(loaded.arrays, moments.conventions)
            for name in self._bucketed:
                if box := loaded.in_view(name).crop_box:
                    counts.shapes[name, CropShape(box.height, box.width, loaded.clip_frames)] += 1
        counts.rows, counts.files = len(keys), len(set(keys))
        self.files_probed += len(set(keys)) + rejected
        return counts, keys

    def _samples_to_probe(self, shards_probed: int) -> int:
        if self._prepared.recipe.video:
            in_all = _VIDEOS_PROBED_IN_ALL if self._is_thorough else _VIDEOS_PROBED_BRIEFLY
            return in_all // shards_probed
        if self._needs_shapes:
            return _IMAGES_DECODED_IN_ALL // shards_probed
        return _SOUNDS_DECODED if self._needs_steps else _SAMPLES_COUNTED

    @property
    def _grows_with_bytes(self) -> bool:
        """Tell whether a larger file gives more to store, as a longer sound does."""
        video = self._prepared.recipe.video
        return self._needs_steps or bool(video and video.clips in ("consecutive", "sliding"))

    def _is_archive(self, task: WriteTask) -> bool:
        return KINDS[self._prepared.shards[task.shard].kind].is_archive

    def _is_read_in_order(self, task: WriteTask) -> bool:
        return KINDS[self._prepared.shards[task.shard].kind].is_read_in_order


def _noting_shares(samples: Iterable[Sample], shares: list[float], most: float) -> Iterator[Sample]:
    """Yield samples and append their shares to `shares`, until those add up to `most`."""
    for sample in samples:
        shares.append(sample.share)
        yield sample
        if sum(shares) >= most:
            return


def _count_captions(source: ShardSource, keys: Sequence[str], counts: RowCounts) -> list[str]:
    """Add these rows' further captions and repeats to `counts`, and return all their captions."""
    findings = findings_of(source)
    further = [caption for key in keys for caption in findings.further_captions.get(key, ())]
    counts.further_captions = len(further)
    counts.extra_repeats = sum(findings.repeats.get(key, 1) - 1 for key in keys)
    return [source.caption(key) or "" for key in keys] + further
