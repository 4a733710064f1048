"""This module holds a model on its device, and finds the precision in which it should run.

The candidates are tried from the fastest down to float32. Each is compared with float32 on a few
samples. `selection.py` adds the fast paths, and reacts to overflows during the run.
"""

import math
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.errors import ModelError, first_line, get_logger, is_out_of_memory
from latent_assets.models.contract import FormUsed, Model, Network
from latent_assets.models.device import Device
from latent_assets.models.fast_paths import in_type
from latent_assets.models.rescaling import rescaled
from latent_assets.models.saved_types import InHalfPrecision, place_what_fits
from latent_assets.recipe import Precision

logger = get_logger(__name__)

TOLERANCE = 1e-2
LARGE_BYTES = 2**29
"""Float32 weights of at least this size are freed once the model runs in half precision."""
HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
RESCALED = "rescaled float16"

Outputs = tuple[Tensor, ...]
"""A network has several outputs if several columns share it."""


class Mode(NamedTuple):
    """A mode is one way to run a model. The defaults describe plain float32."""

    body: Module
    precision: str = "float32"
    """The precision is one that a recipe can name, or `RESCALED`."""
    fast_path: str | None = None
    error: float = 0.0
    """The error is measured relative to plain float32, and is NaN after an overflow."""

    @property
    def is_half(self) -> bool:
        return _in_recipe(self.precision) in HALF_TYPES

    @property
    def is_exact(self) -> bool:
        return self.precision == "float32" and not self.fast_path

    def summary(self, model: str) -> FormUsed:
        error = None if math.isnan(self.error) else self.error
        is_rescaled = self.precision == RESCALED
        return FormUsed(model, _in_recipe(self.precision), is_rescaled, self.fast_path, error)


class LoadedModel:
    """A loaded model is resident on its device, and runs a batch in any given mode."""

    def __init__(self, model: Model, device: Device) -> None:
        self.name: str = model.description.conventions["model"]
        self.description = model.description
        self.device = device
        self._model = model
        self.network = self._load()
        self.has_float32 = True
        self._float32: Callable[[], Module | None] = weakref.ref(self.network.body)
        self._loading = threading.Lock()

    def exact(self) -> Mode:
        """Return the float32 mode. Freed weights are reloaded, and live while it is referenced."""
        with self._loading:
            if (body := self._float32()) is None:
                body = self._load().body
                self._float32 = weakref.ref(body)
        return Mode(body)

    def release_float32_if_large(self) -> None:
        if self.network.keeps_saved_types:
            return
        if sum(weight.nbytes for weight in self.network.body.parameters()) >= LARGE_BYTES:
            self.has_float32 = False
            self.network = self.network._replace(body=torch.nn.Identity())

    def compute(self, mode: Mode, inputs: Tensor, is_recurring: bool = False) -> Outputs:
        """Run a batch. `is_recurring` says that many more batches of this shape will follow."""
        dtype = HALF_TYPES.get(mode.precision, torch.float32)
        with self.device.arithmetic(mode.precision, is_recurring):
            fed = self.network.prepare(inputs)
            if isinstance(fed, Tensor) and fed.is_floating_point():
                fed = fed.to(dtype)
            output = mode.body(fed)
        return output if isinstance(output, tuple) else (output,)

    def warn(self, predicate: str) -> None:
        """Log a warning that starts with the model's name."""
        logger.warning("%s %s", self.name, predicate)

    @torch.inference_mode(False)
    def _load(self) -> Network:
        network, device = self._model.load(), self.device
        try:
            network.prepare.to(device.torch_device)
            if network.keeps_saved_types:
                place_what_fits(network.body, device, self.name)
            else:
                device.place(network.body, keeps_layout=network.is_from_factory)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                f"the weights of {self.name} do not fit in the free memory of {device.name}. "
                "End what else uses it, or encode one asset at a time."
            ) from None
        return network


class Trial:
    """A trial builds modes, and compares them with float32 on the first samples of a batch."""

    def __init__(self, model: LoadedModel, inputs: Tensor, is_recurring: bool = False) -> None:
        self._model = model
        self._is_discrete = model.description.is_discrete
        self._exact = model.exact()
        self._samples = _samples_to_check(model, inputs)
        # cuDNN caches its first choice of algorithm for a shape, even if it was not benchmarked.
        self._is_recurring = is_recurring and len(self._samples) == len(inputs)
        self._expected: Outputs | None = None

    def fastest_within_tolerance(self, precisions: list[str]) -> Mode:
        """Choose for `precision: auto`. The last candidate is float32, so one always qualifies."""
        if self._model.network.is_from_factory:
            precisions = list(filter(self._can_run, precisions))
        mode, errors = self._first_within_tolerance(precisions)
        assert mode
        if errors and not mode.is_half:
            verdicts = ", ".join(
                f"{name} overflows" if math.isnan(error) else f"{name} is {error:.1e} off"
                for name, error in errors.items()
            )
            self._model.warn(
                f"runs in {mode.precision}, which is slow, because no faster form is within "
                f"{TOLERANCE:.0e} of float32: {verdicts}."
            )
        return mode

    def as_requested(self, precisions: list[str]) -> Mode:
        """Return the best mode in the first of these precisions, even if it is out of tolerance."""
        requested = precisions[0]
        alike = [name for name in precisions if _in_recipe(name) == requested]
        mode, errors = self._first_within_tolerance(alike)
        if mode:
            return mode
        finite = {name: error for name, error in errors.items() if not math.isnan(error)}
        best = min(finite, key=finite.__getitem__, default=requested)
        if finite and self._is_discrete:
            self._model.warn(
                f"in {requested} changes {100 * errors[best]:.2g}% of an image's codes. "
                "`precision: auto` changes none."
            )
        elif finite:
            self._model.warn(
                f"in {requested} is {errors[best]:.1e} from float32, and so are the values that it "
                f"stores. `precision: auto` stays within {TOLERANCE:.0e}."
            )
        return self.build(best)._replace(error=errors[best])

    def build(self, precision: str) -> Mode:
        body, network = self._exact.body, self._model.network
        if precision == RESCALED:
            body = rescaled(body, network.rescalable, lambda watched: self._run(Mode(watched)))
        elif precision in HALF_TYPES and network.keeps_saved_types:
            body = InHalfPrecision(body, HALF_TYPES[precision], self._model.device)
        elif precision in HALF_TYPES:
            kept = network.too_large_for_float16 if precision == "float16" else ()
            body = in_type(body, HALF_TYPES[precision], kept)
        return Mode(body, precision)

    def measured(self, mode: Mode) -> Mode:
        """Return the mode with its worst sample's relative L2 error, or share of changed codes."""
        if mode.is_exact:
            return mode
        if self._expected is None:
            self._expected = self._run(self._exact)
        # Each output is measured apart, as the patches would hide an error in a class token.
        errors = torch.cat(list(map(self._errors, self._run(mode), self._expected)))
        return mode._replace(error=float(errors.max().nan_to_num(torch.nan, posinf=torch.nan)))

    def _run(self, mode: Mode) -> Outputs:
        return self._model.compute(mode, self._samples, self._is_recurring and not mode.is_exact)

    def _errors(self, values: Tensor, expected: Tensor) -> Tensor:
        if self._is_discrete:
            return (values != expected).flatten(1).float().mean(1)
        # Log-variances are large and nearly constant, and would hide an error in the means.
        parts = len(values) * (2 if self._model.description.is_posterior else 1)
        values, expected = values.float().reshape(parts, -1), expected.float().reshape(parts, -1)
        errors: Tensor = (values - expected).norm(dim=-1) / expected.norm(dim=-1)
        return errors

    def _can_run(self, precision: str) -> bool:
        """Check that a user's module runs in this precision, as mixed dtypes raise an error."""
        try:
            if precision in HALF_TYPES:
                self._run(self.build(precision))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._model.warn(f"cannot run in {precision} ({first_line(error)}).")
            return False
        return True

    def _first_within_tolerance(self, names: list[str]) -> tuple[Mode | None, dict[str, float]]:
        """Return the first mode that is close enough, and the errors of those before it."""
        errors: dict[str, float] = {}
        for precision in names:
            mode = self.measured(self.build(precision))
            if mode.error <= (0 if self._is_discrete else TOLERANCE):
                return mode, errors
            errors[precision] = mode.error
            del mode  # The next mode may need its memory.
        return None, errors


def _samples_to_check(model: LoadedModel, inputs: Tensor) -> Tensor:
    """Return a batch's first samples. Each frame of a clip counts as a sample."""
    if "frame" not in model.description.dimensions:
        return inputs[: model.device.samples_checked]
    if not model.network.is_from_factory:  # A user's model may take only the recipe's lengths.
        # A long clip takes minutes in float32, and three latent frames pass through every layer.
        inputs = inputs[:, :, : 1 + 2 * model.description.conventions["temporal_downsampling"]]
    return inputs[: math.ceil(model.device.samples_checked / inputs.shape[2])]


def candidate_precisions(model: LoadedModel, requested: Precision) -> list[str]:
    """Return the requested precision and the slower ones that a run may fall back to."""
    names = [*model.device.fast_precisions(), "float32"]
    if requested in names:
        names = names[names.index(requested) :]
    elif requested in HALF_TYPES:
        names = [requested, *(name for name in names if name not in HALF_TYPES)]
    elif requested == "tf32" or model.description.is_discrete:
        # Under `auto`, a tokenizer's codes must match float32 exactly. Checking a few samples
        # cannot guarantee that, and an overflow cannot be detected in integer output.
        names = ["float32"]
    if names[0] == "float16" and model.network.rescalable:
        names.insert(1, RESCALED)
    return names


def _in_recipe(precision: str) -> str:
    """Return the name by which a recipe asks for this precision."""
    return "float16" if precision == RESCALED else precision
