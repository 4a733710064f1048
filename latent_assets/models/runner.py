"""Runs one loaded model on batches, and lets no value through that is not finite."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch

from latent_assets.errors import ModelError, abridge
from latent_assets.models.contract import Encoded, Model, Workload
from latent_assets.models.device import Device
from latent_assets.models.forms import Form, Forms
from latent_assets.models.memory import BatchLimit
from latent_assets.models.storing import to_stored
from latent_assets.models.summaries import summarize
from latent_assets.recipe import Precision, StoredType
from latent_assets.statistics import ChannelStats


class _Launched(NamedTuple):
    form: Form
    computed: torch.Tensor
    as_stored: torch.Tensor
    wait: Callable[[], Encoded | None]
    """None if a value is not finite."""


class Runner:
    def __init__(
        self, model: Model, device: Device, precision: Precision, storage: StoredType
    ) -> None:
        self._description = model.description
        self._name = model.description.conventions["model"]
        self._device = device
        self._storage = storage
        self._forms = Forms(model, device, precision)
        self._has_chosen = False
        # float32 takes twice the memory, so a batch that fitted may not when it is redone.
        self._redo_limit = BatchLimit()
        self.workload = Workload()
        """Set it before the first batch, on which the model's form is chosen."""
        self.seconds_choosing = 0.0

    @torch.inference_mode()
    def start(self, inputs: torch.Tensor, keys: Sequence[str]) -> Callable[[], Encoded]:
        """Queue a batch from `Device.upload`. The function returned waits for its result."""
        if not self._has_chosen:
            started = time.perf_counter()
            self._forms.choose(inputs, self.workload)
            self._has_chosen, self.seconds_choosing = True, time.perf_counter() - started
        launched = self._launch(inputs, is_exact=False)

        def redo(part: slice) -> Encoded:
            again = self._launch(inputs[part], is_exact=True)
            return again.wait() or self._refuse(again, keys[part])

        def finish() -> Encoded:
            if encoded := launched.wait():
                return encoded
            if launched.form is self._forms.exact:
                self._refuse(launched, keys)
            redone = Encoded.joined(self._redo_limit.in_parts(redo, keys))
            self._forms.report_overflow(launched.form)
            return redone

        return finish

    @torch.inference_mode()
    def output_shape(self, inputs: torch.Tensor) -> tuple[int, ...]:
        """Of one sample. Unlike `start`, it bases no choice on these inputs."""
        return tuple(self._forms.compute(self._forms.exact, inputs).shape[1:])

    @torch.inference_mode()
    def _launch(self, inputs: torch.Tensor, is_exact: bool) -> _Launched:
        forms, stop = self._forms, self._device.stopwatch()
        if is_exact:
            form, computed = forms.exact, forms.compute(forms.exact, inputs)
        else:
            form, computed = forms.compute_fastest(inputs)
        stored, values = to_stored(computed, self._storage)
        count, *summary = summarize(values, self._description)
        seconds = stop()
        download = self._device.download(stored, *summary)

        def wait() -> Encoded | None:
            rows, mean, deviations, is_finite = download()
            stats = ChannelStats(count, mean, deviations)
            precision = str(form.dtype).removeprefix("torch.")
            return Encoded(rows, stats, precision, seconds()) if is_finite else None

        return _Launched(form, computed, values, wait)

    def _refuse(self, launched: _Launched, keys: Sequence[str]) -> NoReturn:
        def failing(values: torch.Tensor) -> str:
            finite = values.isfinite().flatten(1).all(1).tolist()
            return abridge(key for key, fine in zip(keys, finite, strict=True) if not fine)

        if not launched.computed.isfinite().all():
            raise ModelError(
                f"{self._name} gives NaN or infinity even in float32, for "
                f"{failing(launched.computed)}. Check its weights."
            )
        raise ModelError(
            f"{self._name} gives values too large for {self._storage}, for "
            f"{failing(launched.as_stored)}. Set `storage: float32`."
        )
