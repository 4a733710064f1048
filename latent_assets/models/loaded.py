"""A model on its device, the forms that it can run in, and their distance from plain float32."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.errors import ModelError
from latent_assets.models.contract import Model, Network
from latent_assets.models.device import Device
from latent_assets.models.memory import is_out_of_memory

LARGE_BYTES = 2**29
"""Float32 weights of this size leave the device once the model has another form."""

HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Form(NamedTuple):
    """A form is one way to run a model. The defaults describe plain float32."""

    body: Module
    precision: str = "float32"
    is_rescaled: bool = False
    fast_path: str | None = None
    error: float = 0.0
    """This is the relative error that was measured for it, or NaN if it overflowed."""

    @property
    def input_type(self) -> torch.dtype:
        return torch.float32 if self.is_rescaled else HALF_TYPES.get(self.precision, torch.float32)

    @property
    def is_exact(self) -> bool:
        return self.precision == "float32" and not self.fast_path


class LoadedModel:
    def __init__(self, model: Model, device: Device) -> None:
        self.name: str = model.description.conventions["model"]
        self.description = model.description
        self.device = device
        self._model = model
        self.network = self._load()
        self.has_float32 = True
        self._float32: Callable[[], Module | None] = weakref.ref(self.network.body)
        self._loading = threading.Lock()

    def exact(self) -> Form:
        """Return plain float32. Released weights are loaded again, and stay while they are used."""
        with self._loading:
            if (body := self._float32()) is None:
                body = self._load().body
                self._float32 = weakref.ref(body)
        return Form(body)

    def release_float32_if_large(self) -> None:
        if sum(weight.nbytes for weight in self.network.body.parameters()) >= LARGE_BYTES:
            self.has_float32 = False
            self.network = self.network._replace(body=torch.nn.Identity())

    def compute(self, form: Form, inputs: Tensor, is_recurring: bool = False) -> Tensor:
        """`is_recurring` says that many more batches of this shape will follow."""
        with self.device.arithmetic(form.precision, is_recurring):
            fed = self.network.prepare(inputs)
            output: Tensor = form.body(fed.to(form.input_type) if fed.is_floating_point() else fed)
        return output

    def _load(self) -> Network:
        with torch.inference_mode(False):
            network, device = self._model.load(), self.device
            layout = torch.preserve_format if network.is_from_factory else device.memory_format
            try:
                network.prepare.to(device.torch_device)
                network.body.to(device.torch_device, memory_format=layout)  # type: ignore[call-overload]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise ModelError(
                    f"the weights of {self.name} do not fit in the free memory of {device.name}. "
                    "End what else uses it, or encode one asset at a time."
                ) from None
        return network


class Check:
    """A check compares forms with plain float32 on the first samples of a batch."""

    def __init__(self, model: LoadedModel, inputs: Tensor, is_recurring: bool = False) -> None:
        self.model = model
        self.exact = model.exact()
        self._samples = inputs[: model.device.samples_checked]
        # cuDNN keeps the algorithm that it first takes for a shape, whether it timed it or not.
        self._is_recurring = is_recurring and len(self._samples) == len(inputs)
        self._expected: Tensor | None = None

    def run(self, form: Form) -> Tensor:
        values = self.model.compute(form, self._samples, self._is_recurring and not form.is_exact)
        if self.model.description.is_discrete:
            return values.flatten(1)
        # Log-variances are large and nearly constant, and would hide an error in the means.
        parts = 2 if self.model.description.is_posterior else 1
        return values.float().reshape(len(values), parts, -1)

    def measured(self, form: Form) -> Form:
        """Return the form with the relative L2 error of its worst sample.

        For codes, whose numbers say nothing of their likeness, it is the share that has changed.
        """
        if form.is_exact:
            return form
        if self._expected is None:
            self._expected = self.run(self.exact)
        if self.model.description.is_discrete:
            changed = self.run(form) != self._expected
            return form._replace(error=float(changed.float().mean(1).max()))
        distances = (self.run(form) - self._expected).norm(dim=-1)
        worst = (distances / self._expected.norm(dim=-1)).max()
        return form._replace(error=float(worst.nan_to_num(torch.nan, posinf=torch.nan)))
