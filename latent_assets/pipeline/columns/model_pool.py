"""The model pool keeps a device's loaded models from one shard to the next."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from latent_assets.media import modality_of
from latent_assets.models import Model, Workload
from latent_assets.models.memory import BatchLimit
from latent_assets.recipe import Recipe

if TYPE_CHECKING:
    from latent_assets.models.device import Device
    from latent_assets.models.runner import Runner
    from latent_assets.pipeline.columns.contract import ColumnProducer

RunnerT = TypeVar("RunnerT")

# These are the batch size and the queue depth of a pass that runs no model on its samples.
_WITHOUT_MODELS = 32, 2


class ModelPool:
    """The pool imports torch only when a model is first needed, since that takes seconds."""

    def __init__(self, recipe: Recipe, device: str | None = "cpu") -> None:
        """Without a `device`, the pool takes the first visible GPU, or else the CPU."""
        self.modality = modality_of(recipe)
        self.batch_limit = BatchLimit()
        self.batch_size, self.batches_ahead = _WITHOUT_MODELS
        self._recipe = recipe
        self._device_name = device
        self._runners: dict[Model, Any] = {}
        self._batched_runners: set[Runner] = set()

    @cached_property
    def device(self) -> "Device":
        from latent_assets.models.device import find_device

        return find_device(self._device_name)

    @property
    def is_on_gpu(self) -> bool:
        return bool(self._runners) and self.device.is_cuda

    @property
    def seconds_choosing(self) -> float:
        """Return how long the models have taken to choose their precisions and fast paths."""
        return sum(runner.seconds_choosing for runner in self._batched_runners)

    def runner(self, kind: Callable[..., RunnerT], model: Model, user: "ColumnProducer") -> RunnerT:
        """Return the model's runner, which is of the class `kind`. The first call loads it."""
        if model not in self._runners:
            self._runners[model] = kind(model, self.device, user.precision, user.column.dtype)
        runner: RunnerT = self._runners[model]
        return runner

    def load(self, rows: Mapping["ColumnProducer", int], tunes_shapes: bool = True) -> None:
        """Load the models of these columns, and set the batch size of the next pass.

        `rows` estimates each column's work, which decides whether compiling and tuning pay off.
        Short passes turn `tunes_shapes` off, since each would repeat cuDNN's autotuning.
        """
        samples: Counter[Runner] = Counter()
        for producer, count in rows.items():
            if runner := producer.load(self):
                samples[runner] += count
        self.batch_size, self.batches_ahead = _WITHOUT_MODELS
        limit = self.batch_limit
        for runner, count in samples.items():
            self.batch_size, self.batches_ahead = self._full_batch, self.device.batches_ahead
            limit.size = limit.size or self._full_batch
            repeats = count / limit.size / self.modality.usual_shapes if tunes_shapes else 0
            runner.workload = Workload(count, limit, self._recipe.compile, repeats)
            self._batched_runners.add(runner)

    @cached_property
    def _full_batch(self) -> int:
        # The size is chosen once, as torch's caching allocator later makes free memory look small.
        return self._recipe.batch_size or self.device.batch_size(self.modality.pixels_per_sample)
