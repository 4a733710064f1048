"""The model pool keeps a device's loaded models from one shard to the next."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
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

BATCH_SIZE_WITHOUT_MODELS = 32
_BATCHES_AHEAD_WITHOUT_MODELS = 2
# A queued batch keeps its pixels on the GPU in float32, once for each column, in case it overflows.
_MAX_CLIP_PIXELS_AHEAD = 2**26


class ModelPool:
    """The pool imports torch only when a model is first needed, since that takes seconds.

    Attributes:
        modalities: The modality of each input, which is a view or a partner.
        batch_sizes: The size of the next pass's batches, for each input on which a model will run.
        batch_limits: The most samples of each input that are known to fit in memory at once.
    """

    def __init__(self, recipe: Recipe, device: str | None = "cpu") -> None:
        """Without a `device`, the pool takes the first visible GPU, or else the CPU."""
        self.modalities = {view: modality_of(own) for view, own in recipe.by_input().items()}
        self.batch_limits = {view: BatchLimit() for view in self.modalities}
        self.batch_sizes: dict[str, int] = {}
        self.batches_ahead = _BATCHES_AHEAD_WITHOUT_MODELS
        self._recipe = recipe
        self._device_name = device
        self._runners: dict[tuple[Model, str], Any] = {}
        self._batched_runners: set[Runner] = set()

    @cached_property
    def device(self) -> "Device":
        from latent_assets.models.device import find_device

        return find_device(self._device_name)

    @property
    def is_on_gpu(self) -> bool:
        return bool(self._runners) and self.device.is_cuda

    @property
    def batch_size(self) -> int:
        """Return a number of samples that fills a batch in every view."""
        return max(self.batch_sizes.values(), default=BATCH_SIZE_WITHOUT_MODELS)

    @property
    def seconds_choosing(self) -> float:
        """Return how long the models have taken to choose their precisions and fast paths."""
        return sum(runner.seconds_choosing for runner in self._batched_runners)

    def runner(self, kind: Callable[..., RunnerT], model: Model, user: "ColumnProducer") -> RunnerT:
        """Return the model's runner, which is of the class `kind`. The first call loads it."""
        key = model, user.precision
        if key not in self._runners:
            self._runners[key] = kind(model, self.device, user.precision, user.column.dtype)
        runner: RunnerT = self._runners[key]
        return runner

    def unload(self) -> None:
        """Free the device of all models. They are loaded again when they are next needed."""
        if self._runners:
            self._runners.clear()
            self._batched_runners.clear()
            gc.collect()
            self.device.return_unused_memory()

    def load(self, rows: Mapping["ColumnProducer", int], tunes_shapes: bool = True) -> None:
        """Load the models of these columns, and set the batch sizes of the next pass.

        `rows` estimates each column's work, which decides whether compiling and tuning pay off.
        Short passes turn `tunes_shapes` off, since each would repeat cuDNN's autotuning.
        """
        samples: Counter[tuple[Runner, str]] = Counter()
        counted: Counter[Hashable] = Counter()
        for producer, count in rows.items():
            if runner := producer.load(self):
                # Columns that share a call of the model do not add to its work.
                further = max(count - counted[producer.model_call], 0)
                counted[producer.model_call] += further
                samples[runner, producer.column.input] += further
        self.batch_sizes = {view: self._full_batches[view] for _, view in samples}
        self.batches_ahead = self._batches_to_queue() if samples else _BATCHES_AHEAD_WITHOUT_MODELS
        # One VAE encodes targets and controls. Its largest input comes last, and sets its workload.
        for (runner, view), count in reversed(samples.most_common()):
            limit = self.batch_limits[view]
            limit.size = limit.size or self.batch_sizes[view]
            repeats = count / limit.size / self.modalities[view].usual_shapes if tunes_shapes else 0
            runner.workload = Workload(count, limit, self._recipe.compile, repeats)
            self._batched_runners.add(runner)

    def _batches_to_queue(self) -> int:
        """Return the device's queue depth, or less for clips so large that two keep it busy."""
        if not self._recipe.video:
            return self.device.batches_ahead
        sizes = self.batch_sizes.items()
        pixels = max(size * self.modalities[view].pixels_per_sample for view, size in sizes)
        return min(self.device.batches_ahead, max(_MAX_CLIP_PIXELS_AHEAD // pixels, 2))

    @cached_property
    def _full_batches(self) -> dict[str, int]:
        # The sizes are chosen once, as torch's allocator later makes free memory look small.
        return {
            view: self._recipe.batch_size or self.device.batch_size(modality.pixels_per_sample)
            for view, modality in self.modalities.items()
        }
