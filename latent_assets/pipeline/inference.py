"""The second stage of a pass: every model is fed from the same input."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latent_assets.errors import ModelError, abridge
from latent_assets.media import INPUT
from latent_assets.models import Encoded, Model
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.reading import Batch, ShardEnd
from latent_assets.pipeline.tasks import Task
from latent_assets.recipe import Recipe
from latent_assets.statistics import ChannelStats

if TYPE_CHECKING:
    from latent_assets.models.device import Device
    from latent_assets.models.runner import Runner

_BATCH_SIZE_WITHOUT_MODELS = 32
# A window of audio takes about the memory of an image with this many pixels.
_PIXELS_PER_CLIP = 512**2


class StartedBatch(NamedTuple):
    samples: int
    share: float
    results: dict[Output, Callable[[], Encoded]]
    """Each waits for the device."""


class Engine:
    """Holds the loaded models across shards. torch is imported when a batch first needs it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._runners: dict[Model, Runner] = {}

    @cached_property
    def device(self) -> "Device":
        from latent_assets.models.device import Device

        return Device()

    def prepare(self, tasks: Iterable[Task]) -> int:
        """Load what these tasks need and is not yet loaded. Returns the batch size to use."""
        models = {o.model: o.storage for task in tasks for o in task.outputs if o.model}
        if not models:
            return _BATCH_SIZE_WITHOUT_MODELS
        from latent_assets.models.runner import Runner

        for model, storage in models.items():
            if model not in self._runners:
                self._runners[model] = Runner(
                    model, self.device, self._recipe.precision, storage, self._recipe.compile
                )
        return self._batch_size

    @cached_property
    def _batch_size(self) -> int:
        # Chosen once: after a pass, torch's cache makes a GPU's free memory look small.
        pixels = _PIXELS_PER_CLIP if self._recipe.audio else self._recipe.image.size**2
        return self._recipe.batch_size or self.device.batch_size(pixels)

    def run(
        self, events: Generator[Batch | ShardEnd, None, None]
    ) -> Generator[StartedBatch | ShardEnd, None, None]:
        with closing(events):
            for event in events:
                yield self._start(event) if isinstance(event, Batch) else event

    def _start(self, batch: Batch) -> StartedBatch:
        results: dict[Output, Callable[[], Encoded]] = {}
        inputs = None
        for output in batch.task.outputs:
            if output.model is None:
                results[output] = partial(_take_over, batch, output)
                continue
            if inputs is None:
                inputs = self.device.upload([sample[INPUT] for sample in batch.samples])
            oriented = inputs.flip(-1) if output.mirrored else inputs
            results[output] = self._runners[output.model].start(oriented, batch.keys)
        return StartedBatch(len(batch.keys), batch.share, results)


def _take_over(batch: Batch, output: Output) -> Encoded:
    """The moments that the source holds, as if a model had given them."""
    with np.errstate(over="ignore"):
        values = np.array([sample[output.column.name] for sample in batch.samples], output.storage)
    if large := [k for k, row in zip(batch.keys, values, strict=True) if np.isinf(row).any()]:
        raise ModelError(
            f"{abridge(large)} hold values too large for {output.storage}. Set `storage: float32`."
        )
    return Encoded(values, ChannelStats.of_posterior(values), "as imported")
