"""Sends real samples through a real pass, into a temporary store that is then thrown away."""

import math
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from latent_assets.errors import LatentAssetsError, SourceError
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import BatchSettings, ModelPool
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import RecheckTask, WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.overlap import Finished, run_pass
from latent_assets.sources import KINDS, NO_LABEL, Sample, ShardSource, Stamp
from latent_assets.store import Ledger

_FILES_OPENED_AT_ONCE = 64
# A caption that soon comes again is encoded only once, so fewer would make a take look faster.
_ENOUGH_CAPTIONS = 512


class Take(NamedTuple):
    """What one pass of a rehearsal cost."""

    samples: int
    seconds: float
    """How long it took, without the time in which models chose their forms."""
    bytes: dict[ColumnProducer, int]
    """How much it wrote to each column, before compression."""


class Rehearsal:
    """Each take draws new samples of these shards, so that no cache makes it look faster."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        shards: Sequence[str],
        models: ModelPool,
        decoders: DecodePool,
        batching: BatchSettings,
    ) -> None:
        self._prepared = prepared
        self._shard = shards[0]
        self._models = models
        self._decoders = decoders
        self._batching = batching
        self._stamp = prepared.source(self._shard).stamp()
        self._samples = _endless_samples(prepared, shards)
        self._captions = _some_captions(prepared, shards) if prepared.recipe.text else []

    def take(self, producers: Sequence[ColumnProducer], count: int) -> Take:
        """Compute these columns for that many samples. An error of the pass is raised."""
        source = _DrawnSamples(self._samples, count, self._captions, self._stamp)
        with tempfile.TemporaryDirectory(prefix="latent-assets-") as folder:
            (ledger := Ledger(folder)).create()
            prepared = self._prepared
            prepared = _JobOfDrawnSamples(
                prepared.recipe,
                ledger,
                prepared.producers,
                prepared.origin,
                prepared.loader,
                prepared.shards,
                drawn=source,
            )
            with prepared.lease:
                if all(producer.reads_captions for producer in producers):
                    # A run would find these captions in a sample table, and decode nothing.
                    self._run(prepared, [])
                started, choosing = time.perf_counter(), self._models.seconds_choosing
                self._run(prepared, producers)
                seconds = time.perf_counter() - started - (self._models.seconds_choosing - choosing)
            return Take(count, seconds, {o: self._bytes_written(ledger, o) for o in producers})

    def _run(self, prepared: PreparedRecipe, producers: Sequence[ColumnProducer]) -> None:
        shard, stamp = self._shard, self._stamp
        tasks = [
            WriteTask(shard, stamp, list(producers)) if producers else RecheckTask(shard, stamp)
        ]
        for event in list(run_pass(prepared, tasks, self._models, self._decoders, self._batching)):
            if isinstance(event, Finished) and isinstance(event.outcome, LatentAssetsError):
                raise event.outcome

    def _bytes_written(self, ledger: Ledger, producer: ColumnProducer) -> int:
        receipt = ledger.receipts(producer.column, self._shard).newest()
        assert receipt
        return sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in receipt.record.arrays)


class _DrawnSamples:
    """A shard of the next `count` samples. Real captions are dealt out to them in turn."""

    def __init__(
        self, samples: Iterator[Sample], count: int, captions: list[str | None], stamp: Stamp
    ) -> None:
        self._stamp = stamp
        self._samples = samples
        self._count = count
        self._captions = captions or [None]
        self._places: dict[str, int] = {}

    def stamp(self) -> Stamp:
        return self._stamp

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        for sample in islice(self._samples, self._count):
            self._places.setdefault(sample.key, len(self._places))
            yield replace(sample, share=1 / self._count)

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        return self._stamp

    def label(self, key: str) -> int:
        return NO_LABEL

    def caption(self, key: str) -> str | None:
        return self._captions[self._places[key] % len(self._captions)]


@dataclass(frozen=True)
class _JobOfDrawnSamples(PreparedRecipe):
    drawn: ShardSource = field(kw_only=True)

    def source(self, shard: str) -> ShardSource:
        return self.drawn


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
    """Draw loose files from everywhere, as a folder's are often alike. Archives come in order."""
    archives = [shard for shard in shards if KINDS[prepared.shards[shard].kind].is_archive]
    loose = [prepared.shards[shard] for shard in sorted({*shards} - {*archives})]
    files = [file for planned in loose for file in planned.files]
    random.Random(0).shuffle(files)
    for start in range(0, len(files), _FILES_OPENED_AT_ONCE):
        yield KINDS[loose[0].kind].open(
            prepared.origin, files[start : start + _FILES_OPENED_AT_ONCE]
        )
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
