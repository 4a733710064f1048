"""How much a pass will write, and whether the store's disk has room for it."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from rich.filesize import decimal

from latent_assets import quantization
from latent_assets.errors import SourceError, StoreError
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.estimate.probing import Contents, estimate_contents, total_of
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.decode import DecodePool

logger = logging.getLogger(__name__)

_CHUNK_OVERHEAD = 20  # a checksum and an entry in the index
_RECORD_BYTES_PER_ROW = 150
_ESTIMATE_MARGIN = 2


@dataclass
class ColumnSize:
    encoded: int = 0
    carried_over: int = 0
    bytes: int = 0


@dataclass
class Size:
    free_bytes: int | None
    contents: Contents
    columns: dict[ColumnProducer, ColumnSize] = field(default_factory=dict)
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
    prepared: PreparedRecipe,
    tasks: Sequence[WriteTask],
    models: ModelPool,
    pool: DecodePool,
    bucketed: Collection[str] = (),
) -> Size:
    """Estimate what the tasks will write, and which buckets the shards in `bucketed` will fill."""
    contents, broken = estimate_contents(prepared, tasks, pool, bucketed)
    size = Size(prepared.ledger.files.free_bytes(), total_of(contents.values()), broken=broken)
    shapes = {p: p.sample_shape(models) for p in {p for task in tasks for p in task.producers}}
    for task, found in contents.items():
        rows = round(found.rows)
        size.is_estimate |= not found.is_exact or prepared.recipe.compression != "none"
        size.is_estimate |= prepared.modality.usual_shapes > 1
        size.bytes += rows * _RECORD_BYTES_PER_ROW
        for producer in task.producers:
            shape, carried = shapes[producer], task.carried.get(producer, 0)
            entry, steps = (
                _entry_bytes(list(filter(None, shape)), producer.column.dtype),
                found.steps,
            )
            if length := producer.usual_length():
                steps, size.is_estimate = rows * length, True
            written = steps * entry if None in shape else rows * (entry + _CHUNK_OVERHEAD)
            column = size.columns.setdefault(producer, ColumnSize())
            column.encoded += rows - carried
            column.carried_over += carried
            column.bytes += round(written)
            size.bytes += round(written)
    return size


def _entry_bytes(shape: list[int], storage: str) -> int:
    scales = math.prod(shape[:-1]) if storage == quantization.DTYPE else 0
    return math.prod(shape) * np.dtype(storage).itemsize + scales * quantization.SCALE_BYTES
