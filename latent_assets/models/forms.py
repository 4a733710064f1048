"""Keeps a model in the fastest form that holds up, and replaces a form that stops doing so."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.errors import ModelError
from latent_assets.models import precisions
from latent_assets.models.compiling import compiled, seconds_gained
from latent_assets.models.contract import FormUsed, Workload
from latent_assets.models.loaded import HALF_TYPES, Check, Form, LoadedModel
from latent_assets.models.memory import is_out_of_memory
from latent_assets.models.substitution import substituted
from latent_assets.recipe import Precision

logger = logging.getLogger(__name__)

FLOAT32_TOLERANCE = 5e-5
"""Half of what is promised, since only a few samples are compared."""

# A row takes many times as long in float32, so redoing even a few costs more than a slower form.
_OVERFLOWS_TO_STEP_DOWN = 3
_SHARE_TO_STEP_DOWN = 0.02
# We estimate that timing cuDNN's algorithms for a shape pays off after this many batches.
_BATCHES_WORTH_TIMING = 100

_COMPILED = "torch.compile"


@dataclass
class _Record:
    """This counts what has happened since the current precision was chosen."""

    rows: int = 0
    rows_redone: int = 0
    overflows: int = 0
    reason_to_step_down: Tensor | None = None
    """These are the inputs of the overflow that was one too many."""


class Forms:
    """One thread computes, and another may report overflows."""

    def __init__(self, model: LoadedModel, precision: Precision) -> None:
        self._model = model
        self._rungs = precisions.ladder(model, precision)
        self._is_fixed = precision != "auto"
        self._plain = self.chosen = model.exact()
        self._workload = Workload()
        self._record = _Record()
        self._can_step_down = True
        self._graphs_checked: set[tuple[object, ...]] = set()

    def choose(self, inputs: Tensor, workload: Workload) -> None:
        """Choose the precision and the fast path on the first samples of a batch."""
        self._workload = workload
        self._choose_among(self._rungs, inputs)

    def compute(self, inputs: Tensor) -> tuple[Form, Tensor]:
        if self._record.reason_to_step_down is not None:
            self._step_down(self._record.reason_to_step_down, inputs)
        self._record.rows += len(inputs)
        form, is_recurring = self.chosen, self._is_recurring(inputs)
        try:
            if self._holds_for(form, inputs):
                return form, self._model.compute(form, inputs, is_recurring)
        except Exception as error:
            if not form.fast_path or is_out_of_memory(error):
                raise
            self._report_failure(form.fast_path, error)
        self.chosen = self._plain
        return self._plain, self._model.compute(self._plain, inputs, is_recurring)

    def describe(self, form: Form) -> FormUsed:
        error = None if math.isnan(form.error) else form.error
        return FormUsed(self._model.name, form.precision, form.is_rescaled, form.fast_path, error)

    def report_overflow(self, form: Form, inputs: Tensor) -> None:
        """The form gave values that are not finite for these inputs, and float32 did not."""
        record = self._record
        if form is not self.chosen or form.is_exact:
            return
        if form.precision not in HALF_TYPES and form.fast_path:
            self._report_failure(form.fast_path, ValueError("a value is not finite"))
            self.chosen = self._plain
            return
        if not record.overflows:
            logger.warning(
                "%s overflowed in %s, so the rows concerned are redone in float32.",
                self._model.name,
                form.precision,
            )
        record.overflows += 1
        record.rows_redone += len(inputs)
        is_costly = (
            record.rows_redone > _SHARE_TO_STEP_DOWN * record.rows or not self._model.has_float32
        )
        if record.overflows >= _OVERFLOWS_TO_STEP_DOWN and is_costly and self._can_step_down:
            record.reason_to_step_down = inputs

    def _step_down(self, overflowed: Tensor, batch: Tensor) -> None:
        """The next form must hold on the rows that overflowed, and on ordinary ones too."""
        if overflowed.shape[1:] == batch.shape[1:]:
            overflowed = torch.cat([overflowed[: self._model.device.samples_checked // 2], batch])
        before = self.chosen, self._plain
        failed = precisions.Rung(self._plain.precision, self._plain.is_rescaled)
        self._is_fixed, self._record = False, _Record()
        try:
            samples = overflowed[: self._model.device.samples_checked]
            self._choose_among(self._rungs[self._rungs.index(failed) + 1 :], samples)
        except (RuntimeError, MemoryError, ModelError) as error:
            if not (isinstance(error, ModelError) or is_out_of_memory(error)):
                raise
            self.chosen, self._plain = before
            self._can_step_down = False
            logger.warning(
                "%s keeps overflowing in %s, but there is too little memory to try another form. "
                "The rows concerned are still redone in float32.",
                self._model.name,
                failed,
            )
            return
        logger.warning(
            "%s keeps overflowing in %s, so the rest of the run has %s.",
            self._model.name,
            failed,
            self.describe(self.chosen).describe(),
        )

    def _choose_among(self, rungs: list[precisions.Rung], inputs: Tensor) -> None:
        self._try_forms(rungs, inputs)
        if self._plain.precision in HALF_TYPES:
            self._model.release_float32_if_large()
        self._model.device.return_unused_memory()

    def _try_forms(self, rungs: list[precisions.Rung], inputs: Tensor) -> None:
        check = Check(self._model, inputs, self._is_recurring(inputs))
        pick = precisions.as_requested if self._is_fixed else precisions.fastest_within_tolerance
        self.chosen = self._plain = pick(rungs, check)
        self._graphs_checked = {self._graph_of(inputs)}
        for name, build in self._fast_paths(inputs):
            try:
                if body := build(self._plain.body):
                    form = check.measured(self._plain._replace(body=body, fast_path=name))
                    if self._is_close(form, self._plain.error if self._is_fixed else 0):
                        self.chosen = form
                        return
            except Exception as error:  # compilers and private operators raise nearly every type
                if is_out_of_memory(error) and len(inputs) > 1:
                    raise
                self._report_failure(name, error)

    def _fast_paths(
        self, inputs: Tensor
    ) -> Iterator[tuple[str, Callable[[Module], Module | None]]]:
        """Yield the fast paths that are worth a try, with the most wanted first."""
        network, device, setting = self._model.network, self._model.device, self._workload.compile
        if setting is True:
            yield _COMPILED, self._compiled
        if device.is_cuda:
            yield "fused kernels", partial(substituted, substitutes=network.gpu_substitutes)
        elif self._plain.is_exact:
            yield "CPU kernels", partial(substituted, substitutes=network.cpu_substitutes)
        if setting == "auto" and device.gains_by_compiling and self._is_worth_compiling(inputs):
            yield _COMPILED, self._compiled

    def _compiled(self, body: Module) -> Module:
        logger.info("Compiling %s, which can take minutes unless it is cached.", self._model.name)
        return compiled(body, self._model.network.compiled_part, self._full_batch)

    def _is_worth_compiling(self, inputs: Tensor) -> bool:
        def run(body: Module) -> None:
            self._model.compute(self._plain._replace(body=body), inputs, self._is_recurring(inputs))

        if self._full_batch is None:
            return False
        # A short batch leaves the device partly idle, so it counts as no less than a full one.
        batches = self._workload.samples / max(len(inputs), self._full_batch)
        return seconds_gained(self._plain.body, run, batches, self._model.device) > 0

    @property
    def _full_batch(self) -> int | None:
        """Clips and texts differ in length, so their batches have no shape that comes again."""
        batches = self._workload.batches
        return batches.size if batches and self._model.description.sequence_axis is None else None

    def _is_recurring(self, inputs: Tensor) -> bool:
        is_long = self._workload.batches_per_shape >= _BATCHES_WORTH_TIMING
        return is_long and len(inputs) == self._full_batch

    def _graph_of(self, inputs: Tensor) -> tuple[object, ...]:
        """Each bucket may be compiled anew. Clips have too many lengths to check each."""
        return () if self._full_batch is None else (len(inputs) == 1, *inputs.shape[1:])

    def _holds_for(self, form: Form, inputs: Tensor) -> bool:
        graph = self._graph_of(inputs)
        if form.fast_path != _COMPILED or graph in self._graphs_checked:
            return True
        check = Check(self._model, inputs)
        is_close = self._is_close(check.measured(form), check.measured(self._plain).error)
        self._graphs_checked.add(graph)
        return is_close

    def _is_close(self, form: Form, settled_error: float) -> bool:
        """Judge a fast path. It may be twice as far off as a precision that is already settled."""
        tolerance = FLOAT32_TOLERANCE
        if form.precision != "float32":
            tolerance = max(precisions.TOLERANCE, 2 * settled_error)
        if math.isnan(form.error):
            self._report_failure(str(form.fast_path), ValueError("a value is not finite"))
            return False
        if not (is_close := form.error <= tolerance):
            logger.warning(
                "%s with %s is %.1e from plain float32, over the limit of %.0e, "
                "so it runs without.",
                self._model.name,
                form.fast_path,
                form.error,
                tolerance,
            )
        return is_close

    def _report_failure(self, fast_path: str, error: Exception) -> None:
        error = getattr(error, "inner_exception", error)  # the compiler's own says less
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        logger.warning(
            "%s fails with %s (%s), so it runs without.", self._model.name, fast_path, cause
        )
