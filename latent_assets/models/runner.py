"""This module runs a model on batches, and redoes in float32 the rows that overflow."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latent_assets.errors import ModelError, abridge
from latent_assets.models.contract import EncodedBatch, Model, Usage, Workload
from latent_assets.models.device import Device, Seconds
from latent_assets.models.memory import BatchLimit
from latent_assets.models.precisions import LoadedModel, Mode
from latent_assets.models.selection import ModeSelector
from latent_assets.models.storing import summarize, to_stored
from latent_assets.recipe import Precision, StoredType
from latent_assets.statistics import ChannelStats

_Download = Callable[[], tuple[EncodedBatch, NDArray[np.intp]]]
"""A download waits for a batch, and returns it with the numbers of the rows that overflowed."""


class Runner:
    def __init__(
        self, model: Model, device: Device, precision: Precision, storage: StoredType
    ) -> None:
        self._model = LoadedModel(model, device)
        self._device = device
        self._storage = storage
        self._modes = ModeSelector(self._model, precision)
        self._has_chosen = False
        # float32 takes twice the memory, so recomputing rows may need smaller batches.
        self._redo_limit = BatchLimit()
        self.workload = Workload()
        """The caller sets the workload before the first batch, on which the mode is chosen."""
        self.seconds_choosing = 0.0

    @torch.inference_mode()
    def start(self, inputs: Tensor, keys: Sequence[str]) -> Callable[[], EncodedBatch]:
        """Queue a batch from `Device.upload`. The function returned waits for its result."""
        if not self._has_chosen:
            started = time.perf_counter()
            self._modes.choose(inputs, self.workload)
            self._has_chosen, self.seconds_choosing = True, time.perf_counter() - started
        stop = self._device.stopwatch()
        mode, computed = self._modes.compute(inputs)
        return partial(self._finish, self._download(mode, computed, stop), mode, inputs, keys)

    @torch.inference_mode()
    def output_shape(self, inputs: Tensor) -> tuple[int, ...]:
        """Return one sample's output shape. Unlike `start`, this call chooses no mode."""
        return tuple(self._model.compute(self._model.exact(), inputs).shape[1:])

    def _download(self, mode: Mode, computed: Tensor, stop: Callable[[], Seconds]) -> _Download:
        stored, values = to_stored(computed, self._storage)
        count, *summary = summarize(values, self._model.description)
        used = mode.summary(self._model.name)
        seconds, usage = stop(), Usage(frozenset([used.precision]), (used,))
        download = self._device.download(stored, *summary)

        def wait() -> tuple[EncodedBatch, NDArray[np.intp]]:
            rows, mean, deviations, is_finite = download()
            stats = ChannelStats(count, mean, deviations)
            return EncodedBatch(rows, stats, usage, seconds()), np.flatnonzero(~is_finite)

        return wait

    @torch.inference_mode()
    def _finish(
        self, wait: _Download, mode: Mode, inputs: Tensor, keys: Sequence[str]
    ) -> EncodedBatch:
        encoded, failed = wait()
        if not len(failed):
            return encoded
        overflowed = inputs[failed.tolist()]
        redone = self._redo(overflowed, [keys[row] for row in failed])
        self._modes.report_overflow(mode, overflowed)
        if not self._model.has_float32:
            self._device.return_unused_memory()
        encoded.values[failed] = redone.values
        precisions = encoded.usage.precisions if len(failed) < len(keys) else frozenset()
        return EncodedBatch(
            encoded.values,
            self._model.description.statistics_of(encoded.values),
            Usage(precisions | {"float32"}, encoded.usage.forms, redone=len(failed)),
            encoded.seconds + redone.seconds,
        )

    def _redo(self, inputs: Tensor, keys: Sequence[str]) -> EncodedBatch:
        exact = self._model.exact()

        def redo_part(part: slice) -> EncodedBatch:
            stop = self._device.stopwatch()
            computed = self._model.compute(exact, inputs[part])
            encoded, failed = self._download(exact, computed, stop)()
            if len(failed):
                raise self._explain_failure(computed, failed, keys[part])
            return encoded

        return EncodedBatch.joined(self._redo_limit.in_parts(redo_part, keys))

    def _explain_failure(
        self, computed: Tensor, failed: NDArray[np.intp], keys: Sequence[str]
    ) -> ModelError:
        fault, fix = f"values too large for {self._storage}", "Set `storage: float32`"
        rows = list(failed)
        if self._model.description.is_discrete:
            fault, fix = "codes that do not fit in 32 bits", "Split each code into several"
        elif broken := [row for row in rows if not computed[row].isfinite().all()]:
            fault, fix, rows = "NaN or infinity even in float32", "Check its weights", broken
        samples = abridge(keys[row] for row in rows)
        return ModelError(f"{self._model.name} gives {fault}, for {samples}. {fix}.")
