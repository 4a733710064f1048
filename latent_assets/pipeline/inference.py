"""The second stage of a pass: every model is fed from the same input."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ModelError, abridge
from latent_assets.media import INPUT
from latent_assets.models import EncodedBatch, Model, TextEncoder, Usage, Workload
from latent_assets.models.memory import BatchLimit
from latent_assets.pipeline.batching import Batch
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.reading import ShardEnd
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Loaded
from latent_assets.recipe import Recipe

if TYPE_CHECKING:
    from latent_assets.models.device import Device
    from latent_assets.models.runner import Runner
    from latent_assets.models.text.runner import TextRunner

# A window of audio takes about the memory of an image with this many pixels.
_PIXELS_PER_CLIP = 512**2
# A dataset of mixed shapes fills about this many buckets.
_USUAL_BUCKETS = 50

Wait = Callable[[], EncodedBatch]


class BatchSettings(NamedTuple):
    """The defaults are for a pass without models."""

    batch_size: int = 32
    batches_ahead: int = 2


class StartedBatch(NamedTuple):
    batch: Batch
    results: dict[Output, list[Wait]] | ModelError
    """The rows that each column lacks, in parts. Each waits for the device."""

    @property
    def task(self) -> Task:
        return self.batch.task


class ModelPool:
    """Holds the loaded models across shards. torch is imported when a sample first needs it."""

    def __init__(self, recipe: Recipe, device: str | None = "cpu") -> None:
        """With no `device`, it takes the first visible GPU, or else the CPU."""
        self._recipe = recipe
        self._device_name = device
        self._runners: dict[Model, Runner] = {}
        self._text_runners: dict[Model, TextRunner] = {}
        self._limit = BatchLimit()

    @cached_property
    def device(self) -> "Device":
        from latent_assets.models.device import find_device

        return find_device(self._device_name)

    @property
    def is_on_gpu(self) -> bool:
        return bool(self._runners or self._text_runners) and self.device.is_cuda

    @property
    def seconds_choosing(self) -> float:
        return sum(runner.seconds_choosing for runner in self._runners.values())

    def prepare(self, rows: Mapping[Output, int], is_rehearsal: bool = False) -> BatchSettings:
        """Load the models of these columns, each of which lacks about that many rows.

        A rehearsal's passes are short, and each would pay again for tuning cuDNN to its shapes.
        """
        shapes = _USUAL_BUCKETS if self._recipe.image.crop == "bucket" else 1
        samples: Counter[Runner] = Counter()
        for output, count in rows.items():
            if isinstance(output.model, TextEncoder):
                self.text_runner(output)
            elif output.model:
                samples[self._runner(output)] += count
        for runner, count in samples.items():
            self._limit.size = self._limit.size or self._batch_size
            repeats = 0 if is_rehearsal else count / self._limit.size / shapes
            runner.workload = Workload(count, self._limit, self._recipe.compile, repeats)
        return (
            BatchSettings(self._batch_size, self.device.batches_ahead)
            if samples
            else BatchSettings()
        )

    def sample_shape(self, output: Output) -> tuple[int | None, ...]:
        if output.description.shape:
            return output.description.shape
        blank = np.zeros((self._recipe.image.size, self._recipe.image.size, 3), np.uint8)
        return self._runner(output).output_shape(self.device.upload([blank]))

    def text_runner(self, output: Output) -> "TextRunner":
        from latent_assets.models.text.runner import TextRunner

        assert isinstance(output.model, TextEncoder)
        if output.model not in self._text_runners:
            self._text_runners[output.model] = TextRunner(
                output.model, self.device, output.precision, output.storage
            )
        return self._text_runners[output.model]

    def run(
        self, events: Generator[Batch | ShardEnd, None, None]
    ) -> Generator[StartedBatch | ShardEnd, None, None]:
        with closing(events):
            for event in events:
                if isinstance(event, ShardEnd):
                    yield event
                elif not event.task.failed.is_set():
                    yield StartedBatch(replace(event, lacking=[]), self._start(event))

    @cached_property
    def _batch_size(self) -> int:
        # Chosen once: after a pass, torch's cache makes a GPU's free memory look small.
        pixels = _PIXELS_PER_CLIP if self._recipe.audio else self._recipe.image.size**2
        return self._recipe.batch_size or self.device.batch_size(pixels)

    def _runner(self, output: Output) -> "Runner":
        from latent_assets.models.runner import Runner

        assert output.model
        if output.model not in self._runners:
            self._runners[output.model] = Runner(
                output.model, self.device, output.precision, output.storage
            )
        return self._runners[output.model]

    def _start(self, batch: Batch) -> dict[Output, list[Wait]] | ModelError:
        keys = [sample.key for sample in batch.lacking]
        try:
            parts = self._limit.in_parts(partial(self._start_part, batch), keys)
        except ModelError as error:
            return error
        results = defaultdict(list)
        for part in parts:
            for output, wait in part.items():
                results[output].append(wait)
        return results

    def _start_part(self, batch: Batch, part: slice) -> dict[Output, Wait]:
        samples = batch.lacking[part]
        results: dict[Output, Wait] = {}
        uploads = {}
        for output, earlier in batch.earlier.items():
            if not (rows := [n for n, sample in enumerate(samples) if sample.hash not in earlier]):
                continue
            if output.model is None:
                results[output] = partial(_take_over, [samples[n] for n in rows], output)
                continue
            # Picking rows on a GPU would wait for it, so each choice of rows is uploaded.
            if (chosen := tuple(rows)) not in uploads:
                uploads[chosen] = self.device.upload(_arrays([samples[n] for n in rows], INPUT))
            inputs = uploads[chosen]
            oriented = inputs.flip(-1) if output.mirrored else inputs
            results[output] = self._runner(output).start(oriented, [samples[n].key for n in rows])
        return results


def _arrays(samples: Sequence[Loaded], name: str) -> list[NDArray[Any]]:
    return [(sample.arrays or {})[name] for sample in samples]


def _take_over(samples: Sequence[Loaded], output: Output) -> EncodedBatch:
    """The moments that the source holds, as if a model had given them."""
    with np.errstate(over="ignore"):
        values = np.array(_arrays(samples, output.column.name), output.storage)
    if large := [s.key for s, row in zip(samples, values, strict=True) if np.isinf(row).any()]:
        raise ModelError(
            f"{abridge(large)} hold values too large for {output.storage}. Set `storage: float32`."
        )
    usage = Usage(precisions=frozenset(["as imported"]))
    return EncodedBatch(values, output.description.statistics_of(values), usage)
