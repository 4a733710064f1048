"""This module estimates how long a run would take, for `plan --time`.

Real samples go through real passes, into a temporary store that is then thrown away.
"""

import math
import random
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from latent_assets.errors import LatentAssetsError, RecipeError, SourceError, get_logger
from latent_assets.media.loading import DecodeRequest, LoadedSample
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.passes import in_passes
from latent_assets.pipeline.estimate.dry_run import DryRunPool
from latent_assets.pipeline.estimate.sizing import ColumnSize
from latent_assets.pipeline.fleet.devices import LocalSlot, local_slots
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import RecheckTask, Task, WriteTask
from latent_assets.pipeline.stages.overlap import Finished, run_pass
from latent_assets.sources import KINDS, NO_LABEL, Sample, ShardSource, Stamp
from latent_assets.store import Ledger

logger = get_logger(__name__)

# In a shorter pass, filling and draining the pipeline would distort the rate.
_SECONDS_OF_A_PASS = 8.0
_MAX_BYTES_OF_A_PASS = 2**31
_MAX_GROWTH = 16
_FILES_OPENED_AT_ONCE = 64
# A pass over videos draws this many further files, in case some give no clip.
_SPARE_VIDEOS = 32
# Repeated captions are deduplicated, so with fewer captions a pass would look too fast.
_ENOUGH_CAPTIONS = 512


class Duration(NamedTuple):
    start_up: float = 0.0
    """Loading the models, choosing execution modes and the first batch take this many seconds."""
    encoding: float = 0.0
    """Reading, decoding, encoding and writing the samples take this many seconds."""
    samples_timed: int = 0
    device: str | None = None
    devices: int = 1
    """This many devices share the encoding, each taken to be as fast as the one that was timed."""


def estimate_duration(
    prepared: PreparedRecipe, shards: Sequence[str], sizes: Mapping[ColumnProducer, ColumnSize]
) -> Duration:
    """Estimate how long the rows that `sizes` counts would take, with samples of these shards."""
    lacking = [producer for producer, size in sizes.items() if size.encoded]
    if not (lacking and shards):
        return Duration()
    logger.info("Timing a few batches, whose results are not kept.")
    started, has_models = time.perf_counter(), any(producer.runs_a_model for producer in lacking)
    slot, devices = _slot_to_time(prepared) if has_models else (LocalSlot("cpu", 0, None), 1)
    devices, start_up = min(devices, len(shards)), time.perf_counter() - started
    cores = slot.cores if devices > 1 else None
    with slot.claimed(), _LimitedPool(prepared.loader, prepared.recipe.num_workers, cores) as pool:
        models, encoding, timed = ModelPool(prepared.recipe, slot.name), 0.0, 0
        timer = _PassTimer(prepared, _DrawnSamples(prepared, shards), models, pool)
        for producers in in_passes(lacking):
            models.unload()  # A large text encoder has the device alone, as it has in a run.
            part = timer.time_columns(
                {producer: sizes[producer] for producer in producers}, devices
            )
            start_up, encoding = start_up + part.start_up, encoding + part.encoding
            timed += part.samples_timed
    device = models.device.name if has_models else None
    return Duration(start_up, encoding / devices, timed, device, devices)


def _slot_to_time(prepared: PreparedRecipe) -> tuple[LocalSlot, int]:
    """Return the slot to time, and the number of devices. All CPU slots count as one device."""
    slots = local_slots(prepared.recipe.devices)
    gpus = [slot for slot in slots if slot.selector]
    for slot in gpus or slots:
        if slot.suits_this_process:
            return slot, len(gpus) or 1
    raise RecipeError(
        "--time measures the first visible GPU, which `devices` leaves out. Set "
        f"CUDA_VISIBLE_DEVICES={','.join(gpu.selector for gpu in gpus)} and use `--devices all`."
    )


class _TimedPass(NamedTuple):
    samples: int
    seconds: float
    """This excludes the time that the models spent choosing their execution modes."""
    bytes: dict[ColumnProducer, int]
    """The pass wrote this much to each column, before compression."""

    def usual_samples(self, sizes: Mapping[ColumnProducer, ColumnSize]) -> float:
        """Convert the pass's work to an equivalent number of samples of average length."""
        for producer, written in self.bytes.items():
            size = sizes[producer]
            varies = producer.follows_sample_length or "frame" in producer.column.dimensions
            if varies and written and size.bytes:
                return written / (size.bytes / (size.encoded + size.carried_over))
        return self.samples


class _LimitedPool(DryRunPool):
    """This pool ends a shard after `limit` rows, since one video may give thousands of clips."""

    limit: int | None = None

    def load(
        self, requests: Iterable[DecodeRequest | LoadedSample]
    ) -> Generator[LoadedSample, None, None]:
        rows = 0
        with closing(super().load(requests)) as loaded:
            for sample in loaded:
                yield sample
                if not sample.rejection:
                    rows += 1
                if rows == self.limit:
                    return


@dataclass
class _PassTimer:
    prepared: PreparedRecipe
    source: "_DrawnSamples"
    models: ModelPool
    pool: _LimitedPool

    def time_columns(self, sizes: Mapping[ColumnProducer, ColumnSize], devices: int) -> Duration:
        """Load the models of columns that share a pass, and estimate their time on one device."""
        started, models = time.perf_counter(), self.models
        rows = {producer: size.encoded for producer, size in sizes.items()}
        # The real counts are given, since they decide whether a model is compiled.
        models.load({producer: n // devices for producer, n in rows.items()}, tunes_shapes=False)
        loading = time.perf_counter() - started
        first = self.time_pass(list(rows), min(models.batch_size, *rows.values()))

        # Columns may lack different numbers of rows, so each set of them is timed by itself.
        encoding, counted, timed = 0.0, first.samples, first.samples
        for level in sorted(set(rows.values()) - {counted}):
            producers = [producer for producer, count in rows.items() if count >= level]
            measured = self.time_long_pass(producers, level - counted)
            encoding += (level - counted) * measured.seconds / measured.usual_samples(sizes)
            counted, timed = level, timed + measured.samples
        return Duration(loading + models.seconds_choosing + first.seconds, encoding, timed)

    def time_long_pass(self, producers: list[ColumnProducer], most: int) -> _TimedPass:
        """Time ever larger passes, until one lasts long enough or can grow no further."""
        batch_size = self.models.batch_size
        timed = self.time_pass(producers, min(batch_size, most))
        while timed.seconds < _SECONDS_OF_A_PASS:
            room = _MAX_BYTES_OF_A_PASS / (sum(timed.bytes.values()) or 1)
            # Aim above the target time, so that a near miss does not cost another pass.
            growth = min(1.5 * _SECONDS_OF_A_PASS / timed.seconds, room, _MAX_GROWTH)
            count = min(math.ceil(timed.samples * growth / batch_size) * batch_size, most)
            if count == timed.samples or room < 2:
                break
            timed = self.time_pass(producers, count)
        return timed

    def time_pass(self, producers: list[ColumnProducer], count: int) -> _TimedPass:
        """Time the encoding of these columns for `count` samples, and raise any error from it."""
        source, models = self.source, self.models
        shard, stamp = source.name, source.stamp()
        if self.prepared.recipe.video:
            self.pool.limit = count
        only_captions = all(producer.reads_captions for producer in producers)
        self.pool.decodes_clips = not only_captions
        source.draw(count + _SPARE_VIDEOS if self.pool.limit else count)
        with tempfile.TemporaryDirectory(prefix="latent-assets-") as folder:
            prepared = replace(self.prepared, ledger=Ledger(folder), open_shard=lambda *_: source)
            prepared.ledger.create()
            with prepared.lease:
                if only_captions:
                    # A run would find these captions in a sample table, and decode nothing.
                    self._run(prepared, RecheckTask(shard, stamp))
                started, choosing = time.perf_counter(), models.seconds_choosing
                self._run(prepared, WriteTask(shard, stamp, producers))
                seconds = time.perf_counter() - started - (models.seconds_choosing - choosing)
            written = dict.fromkeys(producers, 0)
            for producer in producers:
                receipt = prepared.ledger.receipts(producer.column, shard).newest()
                assert receipt
                for array in receipt.record.arrays:
                    written[producer] += math.prod(array.shape) * np.dtype(array.dtype).itemsize
        return _TimedPass(count, seconds, written)

    def _run(self, prepared: PreparedRecipe, task: Task) -> None:
        for event in list(run_pass(prepared, [task], self.models, self.pool)):
            if isinstance(event, Finished) and isinstance(event.outcome, LatentAssetsError):
                raise event.outcome


class _DrawnSamples:
    """This shard has new samples for each pass, so that no cache makes the pass faster."""

    def __init__(self, prepared: PreparedRecipe, shards: Sequence[str]) -> None:
        self.name, self._count = shards[0], 0
        self._is_read_twice = any(text.sees_controls for text in prepared.recipe.text)
        """An encoder that sees controls reads the shard again, and must get the same samples."""
        self._drawn: list[Sample] = []
        self._stamp = prepared.source(self.name).stamp()
        self._samples = _endless_samples(prepared, shards)
        self._captions = _some_captions(prepared, shards) if prepared.recipe.text else []
        self._places: dict[str, int] = {}

    def draw(self, count: int) -> None:
        self._count, self._drawn = count, []

    def stamp(self) -> Stamp:
        return self._stamp

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        if self._drawn:
            yield from self._drawn
            return
        self._places = {}
        for sample in islice(self._samples, self._count):
            self._places.setdefault(sample.key, len(self._places))
            drawn = replace(sample, share=1 / self._count)
            if self._is_read_twice:
                self._drawn.append(drawn)
            yield drawn

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        return self._stamp

    def label(self, key: str) -> int:
        return NO_LABEL

    def caption(self, key: str) -> str | None:
        """Assign real captions to the samples round-robin."""
        return self._captions[self._places[key] % len(self._captions)] if self._captions else None


def _endless_samples(prepared: PreparedRecipe, shards: Sequence[str]) -> Iterator[Sample]:
    """Yield the shards' samples again and again, unless none can be read."""
    has_samples = True
    while has_samples:
        has_samples = False
        for source in _sources(prepared, shards):
            with suppress(SourceError):  # The run would go on with the other shards too.
                for sample in source.samples():
                    has_samples = True
                    yield sample


def _sources(prepared: PreparedRecipe, shards: Sequence[str]) -> Iterator[ShardSource]:
    """Yield loose files shuffled, as a folder's files are often alike, and then the archives."""
    archives = [shard for shard in shards if KINDS[prepared.shards[shard].kind].is_archive]
    loose = [prepared.shards[shard] for shard in sorted({*shards} - {*archives})]
    files = [file for planned in loose for file in planned.files]
    random.Random(0).shuffle(files)
    for start in range(0, len(files), _FILES_OPENED_AT_ONCE):
        some = files[start : start + _FILES_OPENED_AT_ONCE]
        yield KINDS[loose[0].kind].open(prepared.origin, some)
    yield from map(prepared.source, archives)


def _some_captions(prepared: PreparedRecipe, shards: Sequence[str]) -> list[str | None]:
    """Read whole shards beforehand, since an archive's captions are known only at its end."""
    captions: list[str | None] = []
    for source in map(prepared.source, shards):
        with suppress(SourceError):
            keys = [sample.key for sample in source.samples()]
            captions += map(source.caption, keys)
        if len(captions) >= _ENOUGH_CAPTIONS:
            break
    return captions
