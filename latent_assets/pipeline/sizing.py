"""How much a pass will write, and whether the store's disk has room for it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from latent_assets import quantization
from latent_assets.errors import SourceError, StoreError
from latent_assets.media import INPUT
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.decoders import DecodePool
from latent_assets.pipeline.inference import ModelPool
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Request

logger = logging.getLogger(__name__)

_SHARDS_PROBED = 8
_IMAGES_PROBED = 256
_CLIPS_PROBED = 4
_USUAL_TOKENS = 40
_CHUNK_OVERHEAD = 20  # a checksum and an entry in the index
_RECORD_BYTES_PER_ROW = 150
_ESTIMATE_MARGIN = 2


class _Extent(NamedTuple):
    rows: float
    steps: float = 0.0
    """Along time, over all rows."""
    is_exact: bool = True


@dataclass
class ColumnSize:
    encoded: int = 0
    carried_over: int = 0
    bytes: int = 0


@dataclass
class Size:
    free_bytes: int | None
    columns: dict[Output, ColumnSize] = field(default_factory=dict)
    bytes: int = 0
    """Of the columns and their sample tables."""
    is_estimate: bool = False
    broken: dict[str, SourceError] = field(default_factory=dict)
    """The shards that failed when they were probed."""

    @property
    def fits(self) -> bool:
        return self.free_bytes is None or self.bytes <= self.free_bytes

    @property
    def cannot_fit(self) -> bool:
        """An estimate has to miss by far before it stops a run."""
        margin = _ESTIMATE_MARGIN if self.is_estimate else 1
        return self.free_bytes is not None and self.bytes > margin * self.free_bytes


def require_room(prepared: PreparedRecipe, size: Size) -> None:
    if size.fits:
        return
    problem = (
        f"this run would write {'about ' * size.is_estimate}{decimal(size.bytes)}, but the disk of "
        f"{prepared.ledger.path} has {decimal(size.free_bytes or 0)} free."
    )
    if size.cannot_fit:
        raise StoreError(
            f"{problem} Make room, as `latent-assets gc` may, or store less: `latent-assets plan` "
            "gives each column's size. To run regardless, set `check_room: false`."
        )
    logger.warning("%s It goes ahead, as that is an estimate.", problem)


def size_of(
    prepared: PreparedRecipe, tasks: Sequence[Task], engine: ModelPool, decoders: DecodePool
) -> Size:
    tasks = [task for task in tasks if task.outputs]
    size = Size(prepared.ledger.files.free_bytes())
    shapes = {o: engine.sample_shape(o) for o in {o for task in tasks for o in task.outputs}}
    for task, extent in _extents(prepared, tasks, decoders, size.broken).items():
        rows = round(extent.rows)
        size.is_estimate |= not extent.is_exact or prepared.recipe.compression != "none"
        size.is_estimate |= prepared.recipe.image.crop == "bucket"
        size.bytes += rows * _RECORD_BYTES_PER_ROW
        for output in task.outputs:
            shape, carried = shapes[output], task.carried.get(output, 0)
            entry = _entry_bytes(list(filter(None, shape)), output.storage)
            steps = extent.steps
            if output.column.is_of_captions:
                text = output.column.conventions
                steps = rows * min(
                    text["max_length"], math.inf if text["padded"] else _USUAL_TOKENS
                )
                size.is_estimate = True
            written = steps * entry if None in shape else rows * (entry + _CHUNK_OVERHEAD)
            column = size.columns.setdefault(output, ColumnSize())
            column.encoded += rows - carried
            column.carried_over += carried
            column.bytes += round(written)
            size.bytes += round(written)
    return size


def _entry_bytes(shape: list[int], storage: str) -> int:
    scales = math.prod(shape[:-1]) if storage == quantization.DTYPE else 0
    return math.prod(shape) * np.dtype(storage).itemsize + scales * quantization.SCALE_BYTES


def _extents(
    prepared: PreparedRecipe,
    tasks: Sequence[Task],
    decoders: DecodePool,
    broken: dict[str, SourceError],
) -> dict[Task, _Extent]:
    """Only reading it all tells an archive's rows or a clip's length, so a few speak for all."""
    extents = {task: _Extent(task.rows or 0) for task in tasks}
    unknown = [task for task in tasks if task.rows is None or (prepared.recipe.audio and task.rows)]
    probed = {}
    for task in unknown[:: math.ceil(len(unknown) / _SHARDS_PROBED) or 1]:
        try:
            probed[task] = _probe(prepared, task, decoders)
        except SourceError as error:
            broken[task.shard] = error
    probed_bytes = sum(task.source_bytes for task in probed) or 1
    rows_per_byte = sum(extent.rows for extent in probed.values()) / probed_bytes
    steps_per_byte = sum(extent.steps for extent in probed.values()) / probed_bytes
    for task in unknown:
        scaled = task.source_bytes * rows_per_byte, task.source_bytes * steps_per_byte
        extent = probed.get(task, _Extent(*scaled, is_exact=False))
        extents[task] = extent._replace(rows=task.rows or extent.rows)
    return extents


def _probe(prepared: PreparedRecipe, task: Task, decoders: DecodePool) -> _Extent:
    """From the shard's first samples, and their share of it."""
    limit = _CLIPS_PROBED if prepared.recipe.audio else _IMAGES_PROBED
    samples = islice(prepared.source(task.shard).samples(), limit)
    if prepared.recipe.audio:
        hop = prepared.outputs[0].column.conventions["downsampling"]
        shares, steps = [], 0
        for clip in decoders.load(Request(sample, None) for sample in samples):
            shares.append(clip.share)
            for name, array in (clip.arrays or {}).items():
                steps += array.shape[-1] // (hop if name == INPUT else 1)
    else:
        shares, steps = [sample.share for sample in samples], 0
    if len(shares) < limit:
        return _Extent(len(shares), steps)
    share = sum(shares) or 1
    return _Extent(limit / share, steps / share, is_exact=False)
