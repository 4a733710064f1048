"""This module estimates how much a pass will write, and refuses a run that cannot fit its disk.

`probing.py` counts each shard's rows by their shapes, and this module gives each row its bytes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from latent_assets import quantization
from latent_assets.errors import StoreError, get_logger
from latent_assets.media.loading import LoadedSample
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.text import CaptionProducer
from latent_assets.pipeline.estimate.probing import CAPTIONS_MEASURED, Probe, ShardContents
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.row_counts import CropShape, RowCounts
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.store import Column

logger = get_logger(__name__)

_CHUNK_OVERHEAD = 20  # Each chunk has a checksum and an entry in the index.
_TOKENS_IN_A_CHUNK = 64
_RECORD_BYTES_PER_ROW = 150
_ESTIMATE_MARGIN = 2
# A run's brief estimate is trusted only if the disk has room for this many times as much.
_MARGIN_OF_A_BRIEF_ESTIMATE = 8

_Shape = Sequence[float | None]


@dataclass
class ColumnSize:
    encoded: int = 0
    carried_over: int = 0
    bytes: int = 0


class _TokenCounts(NamedTuple):
    """A text column stores this many positions for a usual caption, and for the empty one."""

    usual: float
    empty: float


class SizeEstimate:
    """The estimate says what the tasks will write, in each column and with their sample tables.

    Attributes:
        probe: What was found out about the tasks' shards.
        to_encode: The rows that would go through each stage's models, counted as a run counts them.
        is_estimate: Whether the run may write more or less than `bytes`.
    """

    def __init__(
        self,
        prepared: PreparedRecipe,
        tasks: Sequence[WriteTask],
        models: ModelPool,
        pool: DecodePool,
        known: Mapping[str, ShardContents] | None = None,
    ) -> None:
        """Probe the shards briefly, or thoroughly if given the contents of those `known` so far."""
        self._prepared, self._tasks, self._models, self._pool = prepared, tasks, models, pool
        self._is_thorough = known is not None
        self._inputs = prepared.recipe.by_input()
        self.free_bytes = prepared.ledger.files.free_bytes()
        self.bytes = 0
        self.columns: dict[ColumnProducer, ColumnSize] = defaultdict(ColumnSize)
        self.to_encode: Counter[str] = Counter()
        self.probe = Probe(prepared, tasks, pool, self._is_thorough, known or {})
        is_compressed = prepared.recipe.compression != "none"
        self.is_estimate = bool(tasks) and (is_compressed or not self.probe.has_seen_all)
        producers = {producer for task in tasks for producer in task.producers}
        self._shapes = {producer: producer.sample_shape(models) for producer in producers}
        self._tokens: dict[ColumnProducer, _TokenCounts] = {
            producer: self._count_tokens(producer)
            for producer in producers
            if isinstance(producer, CaptionProducer) and None in self._shapes[producer]
        }
        for task in tasks:
            self._add(task)

    @property
    def fits(self) -> bool:
        return self.free_bytes is None or self.bytes <= self.free_bytes

    def require_room(self) -> None:
        """Raise StoreError if the disk is too small. An estimate within the margin only warns."""
        if self.free_bytes is None:
            return
        is_close = _MARGIN_OF_A_BRIEF_ESTIMATE * self.bytes > self.free_bytes
        if is_close and self.is_estimate and not self._is_thorough:
            SizeEstimate(self._prepared, self._tasks, self._models, self._pool, {}).require_room()
            return
        if self.fits:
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

    def _add(self, task: WriteTask) -> None:
        counts, _ = self.probe.contents.get(task.shard, ShardContents(RowCounts()))
        rows = task.rows or round(counts.rows)
        captions = rows + (task.further_captions or round(counts.further_captions))
        self.bytes += rows * _RECORD_BYTES_PER_ROW
        by_stage: Counter[str] = Counter()
        for producer in task.producers:
            if producer.reads_captions:
                stored, written = captions, self._bytes_of_captions(producer, captions)
            else:
                stored, written = rows, self._bytes_of_samples(producer, rows, counts)
            column, carried = self.columns[producer], task.carried.get(producer, 0)
            column.encoded += stored - carried
            column.carried_over += carried
            column.bytes += round(written)
            self.bytes += round(written)
            if producer.runs_a_model:
                by_stage[producer.stage] = max(by_stage[producer.stage], stored - carried)
        self.to_encode += by_stage

    def _bytes_of_samples(self, producer: ColumnProducer, rows: int, counts: RowCounts) -> float:
        column, shape = producer.column, self._shapes[producer]
        entry = _entry_bytes(shape, column.dtype)
        if None in shape:
            return counts.steps * entry
        cropping = self._inputs[column.input].cropping
        if crops := counts.shapes_of(column.input):
            shapes = (_shape_for(crop, column, shape, cropping.size) for crop in crops)
            entry = fmean([_entry_bytes(each, column.dtype) for each in shapes], [*crops.values()])
        # Without the crops, each counts as a square. A grid of tokens is scaled only by its area.
        if rows and cropping.has_buckets and (not crops or "token" in column.dimensions):
            self.is_estimate = True
        return rows * (entry + _CHUNK_OVERHEAD)

    def _bytes_of_captions(self, producer: ColumnProducer, captions: int) -> float:
        """Count the empty caption too, which every shard that has rows stores once."""
        if not captions:
            return 0
        entry = _entry_bytes(self._shapes[producer], producer.column.dtype)
        if tokens := self._tokens.get(producer):
            chunks = math.ceil((captions * tokens.usual + tokens.empty) / _TOKENS_IN_A_CHUNK)
            return chunks * (_TOKENS_IN_A_CHUNK * entry + _CHUNK_OVERHEAD)
        return (captions + 1) * (entry + _CHUNK_OVERHEAD)

    def _count_tokens(self, producer: CaptionProducer) -> _TokenCounts:
        """Tokenize some captions. A brief estimate takes the most tokens that one can have."""
        longest = producer.model.max_length
        if producer.model.settings.padded:
            return _TokenCounts(longest, longest)
        self.is_estimate = True
        if not self._is_thorough:
            return _TokenCounts(longest, longest)
        captions = [text for found in self.probe.contents.values() for text in found.captions]
        if not captions:
            return _TokenCounts(producer.usual_length(), producer.usual_length())
        tokenizer = producer.model.load_tokenizer()
        blanks = {name: self._usual_crop(name) for name in producer.controls.inputs}
        with_controls = producer.controls.caption_of(LoadedSample("a control", arrays=blanks))
        measured = [captions[number] for number in spread(len(captions), CAPTIONS_MEASURED)]
        tokenized = tokenizer(["", with_controls, *measured])
        empty, empty_with_controls, *lengths = (len(tokenizer.stored_mask(t)) for t in tokenized)
        usual = fmean(min(length + empty_with_controls - empty, longest) for length in lengths)
        return _TokenCounts(usual, empty)

    def _usual_crop(self, input_name: str) -> NDArray[np.uint8]:
        """Return a black picture in the most common shape of this input's crops."""
        total, side = RowCounts(), self._inputs[input_name].cropping.size
        for counts, _ in self.probe.contents.values():
            total.add(counts)
        crops = total.shapes_of(input_name)
        crop = max(crops, key=crops.__getitem__, default=CropShape(side, side))
        return np.zeros((crop.height, crop.width, 3), np.uint8)


def _shape_for(crop: CropShape, column: Column, of_a_square: _Shape, side: int) -> _Shape:
    """Return a row's shape for this crop, given its shape for the longest square of this side."""
    if column.kind == "mask":
        return crop.height, crop.width
    factors = {"height": crop.height / side, "width": crop.width / side}
    factors["token"] = factors["height"] * factors["width"]
    shape = []
    for axis, length in zip(column.dimensions, of_a_square, strict=True):
        assert length
        if axis == "frame" and crop.frames:
            latent_frames = 1 + (crop.frames - 1) // column.conventions["temporal_downsampling"]
            # A first frame that is encoded alone has one latent frame, whatever the clip's length.
            length = min(length, latent_frames)
        shape.append(length * factors.get(axis, 1))
    return shape


def _entry_bytes(shape: _Shape, dtype: str) -> float:
    """Return the bytes of one row, or of one step if a None in `shape` marks it as a sequence."""
    lengths = list(filter(None, shape))
    entry = math.prod(lengths) * np.dtype(dtype).itemsize
    if dtype == quantization.DTYPE:
        entry += math.prod(lengths[:-1]) * quantization.SCALE_BYTES
    return entry
