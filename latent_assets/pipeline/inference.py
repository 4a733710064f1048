"""The second stage of a pass: every model is fed from the same pixels."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from latent_assets.models import Model
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.reading import Batch, ShardEnd
from latent_assets.pipeline.tasks import Task
from latent_assets.recipe import Recipe

if TYPE_CHECKING:
    from latent_assets.models.device import Device
    from latent_assets.models.runner import Encoded, Runner

_BATCH_SIZE_WITHOUT_MODELS = 32


class StartedBatch(NamedTuple):
    samples: int
    share: float
    results: "dict[Output, Callable[[], Encoded]]"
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
        outputs = dict.fromkeys(output for task in tasks for output in task.outputs)
        if not outputs:
            return _BATCH_SIZE_WITHOUT_MODELS
        from latent_assets.models.runner import Runner

        for output in outputs:
            if output.model not in self._runners:
                self._runners[output.model] = Runner(
                    output.model, self.device, self._recipe.precision, output.storage
                )
        return self._batch_size

    @cached_property
    def _batch_size(self) -> int:
        # Chosen once: after a pass, torch's cache makes a GPU's free memory look small.
        return self._recipe.batch_size or self.device.batch_size(self._recipe.image.size)

    def run(
        self, events: Generator[Batch | ShardEnd, None, None]
    ) -> Generator[StartedBatch | ShardEnd, None, None]:
        with closing(events):
            for event in events:
                yield self._start(event) if isinstance(event, Batch) else event

    def _start(self, batch: Batch) -> StartedBatch:
        results = {}
        if batch.task.outputs:
            pixels = self.device.upload(batch.images)
            for output in batch.task.outputs:
                oriented = pixels.flip(-1) if output.mirrored else pixels
                results[output] = self._runners[output.model].start(oriented, batch.keys)
        return StartedBatch(len(batch.keys), batch.share, results)
