"""This module estimates how much a pass will write, and refuses a run that cannot fit its disk.

An archive's row count, the clips' lengths and the images' buckets are known only after a full read.
So this module probes a few samples of a few shards, and extrapolates.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from latent_assets import quantization
from latent_assets.errors import SourceError, StoreError, get_logger
from latent_assets.media.loading import DecodeRequest
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.sources import KINDS

logger = get_logger(__name__)

_SHARDS_PROBED = 8
_SAMPLES_COUNTED = 256
_SEQUENCES_DECODED = 4
_IMAGES_DECODED_IN_ALL = 512
_CHUNK_OVERHEAD = 20  # Each chunk has a checksum and an entry in the index.
_RECORD_BYTES_PER_ROW = 150
_ESTIMATE_MARGIN = 2


class _Contents(NamedTuple):
    rows: float = 0
    steps: float = 0
    """This is the total length of the rows, if they are sequences."""
    buckets: Mapping[tuple[str, str], float] = {}
    """Each pair of a view and one of its buckets has this many rows."""

    def scaled(self, factor: float) -> "_Contents":
        buckets = {name: count * factor for name, count in self.buckets.items()}
        return _Contents(self.rows * factor, self.steps * factor, buckets)


@dataclass
class ColumnSize:
    encoded: int = 0
    carried_over: int = 0
    bytes: int = 0


class SizeEstimate:
    """The estimate says what the tasks will write, in each column and with their sample tables."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        tasks: Sequence[WriteTask],
        models: ModelPool,
        pool: DecodePool,
        bucketed: Collection[str] = (),
    ) -> None:
        """Probe the shards. `buckets` counts only the images of the shards in `bucketed`."""
        self._prepared = prepared
        self.free_bytes = prepared.ledger.files.free_bytes()
        self.bytes = 0
        self.columns: dict[ColumnProducer, ColumnSize] = defaultdict(ColumnSize)
        self.buckets: Counter[tuple[str, str]] = Counter()
        """Each pair of a view and one of its buckets gets about this many rows."""
        self.broken: dict[str, SourceError] = {}
        """These shards failed when they were probed."""
        self.has_seen_all = True
        """This flag stays set as long as no number is extrapolated from a probe."""
        contents = self._probe_shards(tasks, pool, bucketed)
        sizes_vary = prepared.recipe.compression != "none" or bool(
            prepared.recipe.views_with_buckets
        )
        self.is_estimate = bool(tasks) and (sizes_vary or not self.has_seen_all)
        shapes = {p: p.sample_shape(models) for p in {p for task in tasks for p in task.producers}}
        for task in tasks:
            found = contents.get(task, _Contents())
            rows = task.rows or round(found.rows)
            self.buckets.update(found.buckets)
            self.bytes += rows * _RECORD_BYTES_PER_ROW
            for producer in task.producers:
                steps = found.steps
                stored = rows + task.further_captions if producer.reads_captions else rows
                if length := producer.usual_length():
                    steps, self.is_estimate = stored * length, True
                written = _column_bytes(shapes[producer], producer.column.dtype, stored, steps)
                column, carried = self.columns[producer], task.carried.get(producer, 0)
                column.encoded += stored - carried
                column.carried_over += carried
                column.bytes += written
                self.bytes += written

    @property
    def fits(self) -> bool:
        return self.free_bytes is None or self.bytes <= self.free_bytes

    def require_room(self) -> None:
        """Raise StoreError if the disk is too small. An estimate within the margin only warns."""
        if self.free_bytes is None or self.fits:
            return
        needed = f"about {decimal(self.bytes)}" if self.is_estimate else decimal(self.bytes)
        problem = (
            f"this run would write {needed}, but the disk of {self._prepared.ledger.path} has "
            f"{decimal(self.free_bytes)} free."
        )
        if not self.is_estimate or self.bytes > _ESTIMATE_MARGIN * self.free_bytes:
            raise StoreError(
                f"{problem} Make room, as `latent-assets gc` may, or store less: `latent-assets "
                "plan` gives each column's size. To run regardless, set `check_room: false`."
            )
        logger.warning("%s It goes ahead, as that is an estimate.", problem)

    def _probe_shards(
        self, tasks: Sequence[WriteTask], pool: DecodePool, bucketed: Collection[str]
    ) -> dict[WriteTask, _Contents]:
        """Estimate the contents of each task whose rows, lengths or buckets are unknown."""
        has_lengths = any(p.follows_sample_length for task in tasks for p in task.producers)
        unknown = [
            t for t in tasks if t.rows is None or (has_lengths and t.rows) or t.shard in bucketed
        ]
        chosen = unknown[:: math.ceil(len(unknown) / _SHARDS_PROBED) or 1]
        self.has_seen_all = len(chosen) == len(unknown)
        probed, buckets = {}, Counter[tuple[str, str]]()
        for task in chosen:
            try:
                if bucketed:
                    probed[task] = self._probe(task, _IMAGES_DECODED_IN_ALL // len(chosen), pool)
                elif has_lengths:
                    probed[task] = self._probe(task, _SEQUENCES_DECODED, pool)
                else:
                    probed[task] = self._probe(task, _SAMPLES_COUNTED, None)
                buckets.update(probed[task].buckets)
            except SourceError as error:
                self.broken[task.shard], self.has_seen_all = error, False
        found, bytes_seen = probed.values(), sum(task.stamp.source_bytes for task in probed) or 1
        seen = _Contents(sum(f.rows for f in found), sum(f.steps for f in found), buckets)
        return {t: probed.get(t) or seen.scaled(t.stamp.source_bytes / bytes_seen) for t in unknown}

    def _probe(self, task: WriteTask, count: int, pool: DecodePool | None) -> _Contents:
        """Extrapolate a shard's contents from `count` samples, decoding them if given a `pool`."""
        prepared = self._prepared
        samples = prepared.source(task.shard).samples()
        # Neighbouring files are often alike, so loose ones are taken from all over the shard.
        planned = prepared.shards[task.shard]
        stride = math.ceil(len(planned.files) / count) or 1
        if KINDS[planned.kind].is_read_in_order:
            stride = 1
        some = islice(samples, 0, count * stride, stride)
        shares, steps, buckets = [], 0, Counter[tuple[str, str]]()
        if pool is None:
            shares = [sample.share for sample in some]
        else:
            moments, views = prepared.moments, prepared.recipe.views_with_buckets
            for loaded in pool.load(map(DecodeRequest, some)):
                shares.append(loaded.share)
                if loaded.arrays and moments:
                    steps += prepared.modality.latent_steps(loaded.arrays, moments.conventions)
                for view in views:
                    if box := loaded.in_view(view).crop_box:
                        buckets[view, f"{box.width}x{box.height}"] += 1
        found = _Contents(len(shares), steps, buckets)
        if stride == 1 and next(samples, None) is None:
            return found
        self.has_seen_all = False
        return found.scaled(1 / (sum(shares) or 1))


def _column_bytes(shape: Sequence[int | None], dtype: str, rows: int, steps: float) -> int:
    """Return the rows' size in bytes. A None in `shape` marks sequences of total length `steps`."""
    lengths = list(filter(None, shape))
    entry = math.prod(lengths) * np.dtype(dtype).itemsize
    if dtype == quantization.DTYPE:
        entry += math.prod(lengths[:-1]) * quantization.SCALE_BYTES
    return round(steps * entry if None in shape else rows * (entry + _CHUNK_OVERHEAD))
