"""Chooses the form in which a model runs, holding each to plain float32 on real samples."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.errors import ModelError
from latent_assets.models.compiling import InFullBatches, compiled
from latent_assets.models.contract import Model, Workload
from latent_assets.models.device import Device
from latent_assets.models.memory import BatchLimit, is_out_of_memory
from latent_assets.models.substitution import in_type, substituted
from latent_assets.recipe import Precision

logger = logging.getLogger(__name__)

AUTO_TOLERANCE = 1e-2
FLOAT32_TOLERANCE = 5e-5
"""Half of what is promised, since only a few samples are compared."""
SECONDS_WORTH_COMPILING = 300

_COMPILED = "torch.compile"


class Form(NamedTuple):
    body: Module
    dtype: torch.dtype = torch.float32
    fast_path: str | None = None


class Forms:
    """`exact` stays loaded, to redo a batch on which another form overflows."""

    def __init__(self, model: Model, device: Device, precision: Precision) -> None:
        self._precision = precision
        self._name = model.description.conventions["model"]
        self._description = model.description
        self._device = device
        self._network = network = model.load()
        try:
            network.prepare.to(device.torch_device)
            network.body.to(device.torch_device, memory_format=device.memory_format)  # type: ignore[call-overload]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                f"the weights of {self._name} do not fit in the free memory of {device.name}. "
                "End what else uses it, or encode one asset at a time."
            ) from None
        self.exact = self._plain = self.chosen = Form(network.body)
        self._shapes_checked: set[torch.Size] = set()

    def compute(self, form: Form, inputs: Tensor) -> Tensor:
        fed = self._network.prepare(inputs)
        output: Tensor = form.body(fed.to(form.dtype) if fed.is_floating_point() else fed)
        return output

    def compute_fastest(self, inputs: Tensor) -> tuple[Form, Tensor]:
        form = self.chosen
        try:
            if not self._is_new_graph(form, inputs) or self._is_close(
                form, self._check(inputs), is_type_settled=True
            ):
                self._shapes_checked.add(inputs.shape[1:])
                return form, self.compute(form, inputs)
        except Exception as error:
            if not form.fast_path or is_out_of_memory(error):
                raise
            self._report_failure(form.fast_path, error)
        self.chosen = self._plain
        return self._plain, self.compute(self._plain, inputs)

    def report_overflow(self, form: Form) -> None:
        """It gave values that are not finite, where `exact` has given finite ones."""
        if form.dtype != torch.float32:
            logger.warning(
                "%s overflowed in %s; a batch is redone in float32.", self._name, form.dtype
            )
        elif form.fast_path:
            self._report_failure(form.fast_path, ValueError("a value is not finite"))
            self.chosen = self._plain

    def choose(self, inputs: Tensor, workload: Workload) -> None:
        check, self._shapes_checked = self._check(inputs), {inputs.shape[1:]}
        self.chosen = self._plain = self._in_precision(check)
        for name, build in self._fast_paths(inputs, workload):
            try:
                if body := build(self._plain.body):
                    form = self._plain._replace(body=body, fast_path=name)
                    if self._is_close(form, check, is_type_settled=self._precision != "auto"):
                        self.chosen = form
                        return
            except Exception as error:  # compilers and private operators raise nearly every type
                if is_out_of_memory(error) and len(inputs) > 1:
                    raise
                self._report_failure(name, error)

    def _check(self, inputs: Tensor) -> "_Check":
        return _Check(self, inputs[: self._device.samples_checked], self._description.is_posterior)

    def _is_new_graph(self, form: Form, inputs: Tensor) -> bool:
        """Another bucket may be compiled anew. Clips are too many to check each length."""
        is_image = self._description.sequence_axis is None
        is_new = inputs.shape[1:] not in self._shapes_checked
        return form.fast_path == _COMPILED and is_image and is_new

    def _in_precision(self, check: "_Check") -> Form:
        if self._precision != "auto":
            return self._cast(getattr(torch, self._precision))
        for dtype in self._device.half_types():
            error = check.error_of(form := self._cast(dtype))
            logger.info("%s in %s is %.1e from float32.", self._name, dtype, error)
            if error <= AUTO_TOLERANCE:
                return form
            del form  # the next one may need its memory
        return self.exact

    def _cast(self, dtype: torch.dtype) -> Form:
        if dtype == torch.float32:
            return self.exact
        kept = self._network.too_large_for_float16 if dtype == torch.float16 else ()
        return Form(in_type(self.exact.body, dtype, kept), dtype)

    def _fast_paths(
        self, inputs: Tensor, workload: Workload
    ) -> Iterator[tuple[str, Callable[[Module], Module | None]]]:
        """Those worth a try, the most wanted first."""
        # Clips differ in length, so they would be compiled again, and seldom share a batch.
        is_uniform = self._description.sequence_axis is None
        batches = (workload.batches if is_uniform else None) or BatchLimit()
        if workload.compile is True or (
            workload.compile == "auto"
            and is_uniform
            and self._device.gains_by_compiling
            and self._is_long(inputs, batches, workload.samples)
        ):
            logger.info("Compiling %s, which takes minutes unless it is cached.", self._name)
            part = self._network.compiled_part
            yield _COMPILED, partial(compiled, part=part, batches=batches)
        if not self._device.is_cuda and self._plain is self.exact:
            yield "CPU kernels", partial(substituted, substitutes=self._network.cpu_substitutes)

    def _is_long(self, inputs: Tensor, batches: BatchLimit, samples: int) -> bool:
        form = self._plain._replace(body=InFullBatches(self._plain.body, batches))
        self.compute(form, inputs)  # the first call also picks and loads kernels
        stop = self._device.stopwatch()
        self.compute(form, inputs)
        seconds = stop()
        return seconds() * samples / max(batches.size or 1, len(inputs)) >= SECONDS_WORTH_COMPILING

    def _is_close(self, form: Form, check: "_Check", is_type_settled: bool) -> bool:
        """The error of a type that is settled, as by the user, is not held against a path."""
        tolerance = FLOAT32_TOLERANCE if form.dtype == torch.float32 else AUTO_TOLERANCE
        if form.dtype != torch.float32 and is_type_settled:
            tolerance = max(tolerance, 2 * check.error_of(self._plain))
        error = check.error_of(form)
        found = f"{self._name} with {form.fast_path} is {error:.1e} from plain float32"
        if is_close := error <= tolerance:
            logger.info("%s.", found)
        else:
            logger.warning("%s, over the limit of %.0e, so it runs without.", found, tolerance)
        return is_close

    def _report_failure(self, fast_path: str, error: Exception) -> None:
        error = getattr(error, "inner_exception", error)  # the compiler's own says less
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        logger.warning("%s fails with %s (%s), so it runs without.", self._name, fast_path, cause)


class _Check:
    def __init__(self, forms: Forms, samples: Tensor, is_posterior: bool) -> None:
        self._forms = forms
        self._samples = samples
        # Log-variances are large and nearly constant, and would hide an error in the means.
        self._parts = 2 if is_posterior else 1
        self._exact: Tensor | None = None

    def error_of(self, form: Form) -> float:
        """The worst sample's relative L2 error. NaN if a value is not finite."""
        if self._exact is None:
            self._exact = self._computed(self._forms.exact)
        distances = (self._computed(form) - self._exact).norm(dim=-1)
        return float((distances / self._exact.norm(dim=-1)).max())

    def _computed(self, form: Form) -> Tensor:
        values = self._forms.compute(form, self._samples)
        return values.float().reshape(len(values), self._parts, -1)
