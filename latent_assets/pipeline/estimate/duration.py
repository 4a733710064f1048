"""How long a run would take, judging by a few real batches."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from latent_assets.errors import RecipeError
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.estimate.rehearsal import Rehearsal, Take
from latent_assets.pipeline.estimate.sizing import ColumnSize
from latent_assets.pipeline.fleet import LocalSlot, local_slots
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.infer import load_models

logger = logging.getLogger(__name__)

# In a shorter take, the pass's start and end would weigh too much.
SECONDS_OF_A_TAKE = 8.0
_MAX_BYTES_OF_A_TAKE = 2**31
_MAX_GROWTH = 16


class Duration(NamedTuple):
    start_up: float = 0.0
    """The seconds that it takes to load the models, choose their forms and do a first batch."""
    encoding: float = 0.0
    """The seconds that it takes to read, decode, encode and write the samples."""
    samples_timed: int = 0
    device: str | None = None
    devices: int = 1
    """How many devices share the encoding, each taken to be as fast as the one that was timed."""


def time_batches(
    prepared: PreparedRecipe, shards: Sequence[str], sizes: Mapping[ColumnProducer, ColumnSize]
) -> Duration:
    """Estimate how long the rows that `sizes` counts would take, with samples of these shards."""
    rows = {producer: size.encoded for producer, size in sizes.items() if size.encoded}
    if not (rows and shards):
        return Duration()
    logger.info("Timing a few batches, whose results are not kept.")
    started, has_models = time.perf_counter(), any(producer.runs_a_model for producer in rows)
    seat, devices = _seat_to_time(prepared) if has_models else (LocalSlot("cpu", 0, None), 1)
    devices, start_up = min(devices, len(shards)), time.perf_counter() - started
    cores = seat.cores if devices > 1 else None
    with (
        _claimed(seat),
        DecodePool(prepared.loader, prepared.recipe.num_workers, cores) as decoders,
    ):
        started, models = time.perf_counter(), ModelPool(prepared.recipe, seat.name)
        # The real counts are given, since they decide whether a model is compiled.
        batching = load_models(
            models,
            {producer: count // devices for producer, count in rows.items()},
            is_rehearsal=True,
        )
        start_up += time.perf_counter() - started
        rehearsal = Rehearsal(prepared, shards, models, decoders, batching)
        first = rehearsal.take(list(rows), min(batching.batch_size, *rows.values()))

        # Columns may lack different numbers of rows, so each set of them is timed by itself.
        encoding, counted, timed = 0.0, first.samples, 0
        for level in sorted(set(rows.values()) - {counted}):
            producers = [producer for producer, count in rows.items() if count >= level]
            take = _long_take(rehearsal, producers, batching.batch_size, level - counted)
            encoding += (level - counted) * take.seconds / _usual_samples_in(take, prepared, sizes)
            counted, timed = level, timed + take.samples
    return Duration(
        start_up + models.seconds_choosing + first.seconds,
        encoding / devices,
        first.samples + timed,
        models.device.name if has_models else None,
        devices,
    )


def require_timeable(prepared: PreparedRecipe) -> None:
    if prepared.recipe.ray:
        raise RecipeError(
            "--time measures this machine, but the recipe runs on Ray. Call it on one of the "
            "cluster's nodes with `--devices all`, and divide by the number of nodes."
        )


def _seat_to_time(prepared: PreparedRecipe) -> tuple[LocalSlot, int]:
    """Return a seat, and how many like it would work. Seats on a CPU only share its cores."""
    seats = local_slots(prepared.recipe.devices)
    gpus = [seat for seat in seats if seat.selector]
    seat = next((seat for seat in gpus or seats if seat.suits_this_process), None)
    if seat is None:
        visible = ",".join(gpu.selector for gpu in gpus)
        raise RecipeError(
            "--time measures the first visible GPU, which `devices` leaves out. "
            f"Set CUDA_VISIBLE_DEVICES={visible} and use `--devices all`."
        )
    return seat, len(gpus) or 1


@contextmanager
def _claimed(seat: LocalSlot) -> Iterator[None]:
    seat.wait_and_claim()
    try:
        yield
    finally:
        seat.release()


def _long_take(
    rehearsal: Rehearsal, producers: list[ColumnProducer], batch_size: int, most: int
) -> Take:
    """Make ever larger takes, until one lasts long enough or can grow no further."""
    take = rehearsal.take(producers, min(batch_size, most))
    while take.seconds < SECONDS_OF_A_TAKE:
        room = _MAX_BYTES_OF_A_TAKE / (sum(take.bytes.values()) or 1)
        # It aims above the mark, so that a take which falls just short does not cost another.
        growth = min(1.5 * SECONDS_OF_A_TAKE / take.seconds, room, _MAX_GROWTH)
        count = min(math.ceil(take.samples * growth / batch_size) * batch_size, most)
        if count == take.samples or room < 2:
            break
        take = rehearsal.take(producers, count)
    return take


def _usual_samples_in(
    take: Take, prepared: PreparedRecipe, sizes: Mapping[ColumnProducer, ColumnSize]
) -> float:
    """Return how many samples of the usual size a take is worth. Only clips differ in length."""
    moments = next(p for p in prepared.producers if p.column == prepared.moments)
    if prepared.modality.image_size or not (take.bytes.get(moments) and sizes[moments].bytes):
        return take.samples
    size = sizes[moments]
    return take.bytes[moments] / (size.bytes / (size.encoded + size.carried_over))
