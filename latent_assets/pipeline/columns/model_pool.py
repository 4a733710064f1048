"""The model pool keeps a device's loaded models from one shard to the next."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from latent_assets.media import modality_of
from latent_assets.models import Model, Workload
from latent_assets.models.memory import BatchLimit
from latent_assets.recipe import Precision, Recipe

if TYPE_CHECKING:
    from latent_assets.models.device import Device
    from latent_assets.models.runner import Runner

RunnerT = TypeVar("RunnerT")


class BatchSettings(NamedTuple):
    """These settings pace a pass. The defaults are for a pass without models."""

    batch_size: int = 32
    batches_ahead: int = 2


class ModelPool:
    """The pool imports torch only when a model is first needed, since that takes seconds."""

    def __init__(self, recipe: Recipe, device: str | None = "cpu") -> None:
        """Without a `device`, the pool takes the first visible GPU, or else the CPU."""
        self.modality = modality_of(recipe)
        self.batch_limit = BatchLimit()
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

    def runner(
        self, kind: Callable[..., RunnerT], model: Model, precision: Precision, storage: str
    ) -> RunnerT:
        """Return the model's runner, which is of the class `kind`.

        The first call loads the model.
        """
        if model not in self._runners:
            self._runners[model] = kind(model, self.device, precision, storage)
        runner: RunnerT = self._runners[model]
        return runner

    def expect(self, samples: Mapping["Runner", int], is_rehearsal: bool) -> BatchSettings:
        """Tell each runner how many samples lie ahead, which decides whether tuning pays.

        A rehearsal's passes are short, and each would pay again for tuning cuDNN to its shapes.
        """
        if not samples:
            return BatchSettings()
        limit = self.batch_limit
        limit.size = limit.size or self._batch_size
        for runner, count in samples.items():
            repeats = 0 if is_rehearsal else count / limit.size / self.modality.usual_shapes
            runner.workload = Workload(count, limit, self._recipe.compile, repeats)
            self._batched_runners.add(runner)
        return BatchSettings(self._batch_size, self.device.batches_ahead)

    @cached_property
    def _batch_size(self) -> int:
        # The size is chosen once, because torch's cache later makes the free memory look small.
        return self._recipe.batch_size or self.device.batch_size(self.modality.pixels_per_sample)
