"""Runs one loaded model on batches, and lets no value through that is not finite."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.errors import ModelError, abridge
from latent_assets.models.contract import EncodedBatch, Model, Usage, Workload
from latent_assets.models.device import Device, Seconds
from latent_assets.models.forms import Forms
from latent_assets.models.loaded import Form, LoadedModel
from latent_assets.models.memory import BatchLimit
from latent_assets.models.storing import to_stored
from latent_assets.models.summaries import summarize
from latent_assets.recipe import Precision, StoredType
from latent_assets.statistics import ChannelStats

_Download = Callable[[], tuple[EncodedBatch, NDArray[np.intp]]]
"""This waits for a batch, and returns it with the numbers of the rows that are not finite."""


class Runner:
    def __init__(
        self, model: Model, device: Device, precision: Precision, storage: StoredType
    ) -> None:
        self._model = LoadedModel(model, device)
        self._device = device
        self._storage = storage
        self._forms = Forms(self._model, precision)
        self._has_chosen = False
        # float32 takes twice the memory, so rows that fitted may not when they are redone.
        self._redo_limit = BatchLimit()
        self.workload = Workload()
        """Set it before the first batch, on which the model's form is chosen."""
        self.seconds_choosing = 0.0

    @torch.inference_mode()
    def start(self, inputs: torch.Tensor, keys: Sequence[str]) -> Callable[[], EncodedBatch]:
        """Queue a batch from `Device.upload`. The function returned waits for its result."""
        if not self._has_chosen:
            started = time.perf_counter()
            self._forms.choose(inputs, self.workload)
            self._has_chosen, self.seconds_choosing = True, time.perf_counter() - started
        stop = self._device.stopwatch()
        form, computed = self._forms.compute(inputs)
        return partial(self._finish, self._download(form, computed, stop), form, inputs, keys)

    @torch.inference_mode()
    def output_shape(self, inputs: torch.Tensor) -> tuple[int, ...]:
        """Of one sample. Unlike `start`, it bases no choice on these inputs."""
        return tuple(self._model.compute(self._model.exact(), inputs).shape[1:])

    def _download(
        self, form: Form, computed: torch.Tensor, stop: Callable[[], Seconds]
    ) -> _Download:
        stored, values = to_stored(computed, self._storage)
        count, *summary = summarize(values, self._model.description)
        seconds, usage = stop(), Usage(frozenset([form.precision]), (self._forms.describe(form),))
        download = self._device.download(stored, *summary)

        def wait() -> tuple[EncodedBatch, NDArray[np.intp]]:
            rows, mean, deviations, is_finite = download()
            stats = ChannelStats(count, mean, deviations)
            return EncodedBatch(rows, stats, usage, seconds()), np.flatnonzero(~is_finite)

        return wait

    @torch.inference_mode()
    def _finish(
        self, wait: _Download, form: Form, inputs: torch.Tensor, keys: Sequence[str]
    ) -> EncodedBatch:
        encoded, failed = wait()
        if not len(failed):
            return encoded
        overflowed = inputs[failed.tolist()]
        redone = self._redo(overflowed, [keys[row] for row in failed])
        self._forms.report_overflow(form, overflowed)
        if not self._model.has_float32:
            self._device.return_unused_memory()
        encoded.values[failed] = redone.values
        precisions = {"float32", form.precision} if len(failed) < len(keys) else {"float32"}
        return EncodedBatch(
            encoded.values,
            self._model.description.statistics_of(encoded.values),
            Usage(frozenset(precisions), encoded.usage.forms, redone=len(failed)),
            encoded.seconds + redone.seconds,
        )

    def _redo(self, inputs: torch.Tensor, keys: Sequence[str]) -> EncodedBatch:
        exact = self._model.exact()

        def redo_part(part: slice) -> EncodedBatch:
            stop = self._device.stopwatch()
            computed = self._model.compute(exact, inputs[part])
            encoded, failed = self._download(exact, computed, stop)()
            if len(failed):
                raise self._refusal(computed, failed, keys[part])
            return encoded

        return EncodedBatch.joined(self._redo_limit.in_parts(redo_part, keys))

    def _refusal(
        self, computed: torch.Tensor, failed: NDArray[np.intp], keys: Sequence[str]
    ) -> ModelError:
        if self._model.description.is_discrete:
            return ModelError(
                f"{self._model.name} gives codes that do not fit in 32 bits, for "
                f"{abridge(keys[row] for row in failed)}. Split each code into several."
            )
        if broken := [keys[row] for row in failed if not computed[row].isfinite().all()]:
            return ModelError(
                f"{self._model.name} gives NaN or infinity even in float32, for "
                f"{abridge(broken)}. Check its weights."
            )
        return ModelError(
            f"{self._model.name} gives values too large for {self._storage}, for "
            f"{abridge(keys[row] for row in failed)}. Set `storage: float32`."
        )
