"""This module keeps a model in the fastest mode that is accurate enough.

A mode is a precision together with a fast path. One is chosen on the first batch, and is replaced
during the run if it fails or keeps overflowing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.errors import ModelError, first_line, get_logger, is_out_of_memory
from latent_assets.models import precisions
from latent_assets.models.contract import Workload
from latent_assets.models.fast_paths import compiled, seconds_gained, substituted
from latent_assets.models.precisions import LoadedModel, Mode, Outputs, Trial
from latent_assets.recipe import Precision

logger = get_logger(__name__)

FLOAT32_TOLERANCE = 5e-5
"""This tolerance is half of the documented bound, since only a few samples are compared."""

# A row takes many times as long in float32, so redoing even a few costs more than a slower mode.
_OVERFLOWS_TO_STEP_DOWN = 3
_SHARE_TO_STEP_DOWN = 0.02
# We estimate that cuDNN's benchmark mode pays off after this many batches of one shape.
_BATCHES_WORTH_TIMING = 100
_COMPILED = "torch.compile"
_NOT_FINITE = ValueError("a value is not finite")

_Builder = Callable[[Module], Module | None]


@dataclass
class _Overflows:
    """These counts cover the time since the current precision was chosen."""

    rows_computed: int = 0
    rows_redone: int = 0
    batches: int = 0
    decisive_inputs: Tensor | None = None
    """After too many overflows, this holds the latest failing inputs and triggers a fallback."""


class ModeSelector:
    """A selector runs batches in the chosen mode. Another thread may call `report_overflow`."""

    def __init__(self, model: LoadedModel, precision: Precision) -> None:
        self._model = model
        self._precisions = precisions.candidate_precisions(model, precision)
        self._is_fixed = precision != "auto"
        # The plain mode is the chosen one without its fast path.
        self._plain = self._chosen = model.exact()
        self._workload = Workload()
        self._overflows = _Overflows()
        self._can_step_down = True
        self._graphs_checked: set[tuple[object, ...]] = set()

    def choose(self, inputs: Tensor, workload: Workload) -> None:
        """Choose the precision and the fast path on the first samples of a batch."""
        self._workload = workload
        self._choose_among(self._precisions, inputs)

    def compute(self, inputs: Tensor) -> tuple[Mode, Outputs]:
        if self._overflows.decisive_inputs is not None:
            self._step_down(self._overflows.decisive_inputs, inputs)
        self._overflows.rows_computed += len(inputs)
        mode, is_recurring = self._chosen, self._is_recurring(inputs)
        try:
            if self._is_accurate_for(mode, inputs):
                return mode, self._model.compute(mode, inputs, is_recurring)
        except Exception as error:
            if not mode.fast_path or is_out_of_memory(error):
                raise
            self._warn_of_failure(mode.fast_path, error)
        self._chosen = self._plain
        return self._plain, self._model.compute(self._plain, inputs, is_recurring)

    def report_overflow(self, mode: Mode, inputs: Tensor) -> None:
        """Record that the mode gave non-finite values for inputs that succeeded in float32."""
        seen = self._overflows
        if mode is not self._chosen or mode.is_exact:
            return
        if mode.fast_path and not mode.is_half:
            self._warn_of_failure(mode.fast_path, _NOT_FINITE)
            self._chosen = self._plain
            return
        if not seen.batches:
            name = mode.summary(self._model.name).precision
            self._model.warn(f"overflowed in {name}, so the rows concerned are redone in float32.")
        seen.batches += 1
        seen.rows_redone += len(inputs)
        is_frequent = seen.rows_redone > _SHARE_TO_STEP_DOWN * seen.rows_computed
        is_costly = is_frequent or not self._model.has_float32
        if seen.batches >= _OVERFLOWS_TO_STEP_DOWN and is_costly and self._can_step_down:
            seen.decisive_inputs = inputs

    def _step_down(self, overflowed: Tensor, batch: Tensor) -> None:
        """Fall back to a slower mode, validated on the rows that overflowed and on others."""
        count, failed = self._model.device.samples_checked, self._plain.precision
        if isinstance(batch, Tensor) and overflowed.shape[1:] == batch.shape[1:]:
            overflowed = torch.cat([overflowed[: count // 2], batch])
        before = self._chosen, self._plain
        self._is_fixed, self._overflows = False, _Overflows()
        try:
            slower = self._precisions[self._precisions.index(failed) + 1 :]
            self._choose_among(slower, overflowed[:count])
            chosen = self._chosen.summary(self._model.name)
            outcome = f"so the rest of the run has {chosen.describe()}."
        except (RuntimeError, MemoryError, ModelError) as error:
            if not (isinstance(error, ModelError) or is_out_of_memory(error)):
                raise
            self._chosen, self._plain = before
            self._can_step_down = False
            outcome = (
                "but there is too little memory to try another form. "
                "The rows concerned are still redone in float32."
            )
        self._model.warn(f"keeps overflowing in {failed}, {outcome}")

    def _choose_among(self, candidates: list[str], inputs: Tensor) -> None:
        self._try_modes(candidates, inputs)  # Its trial holds the float32 weights until it returns.
        if self._plain.is_half:
            self._model.release_float32_if_large()
        self._model.device.return_unused_memory()

    def _try_modes(self, candidates: list[str], inputs: Tensor) -> None:
        trial = Trial(self._model, inputs, self._is_recurring(inputs))
        pick = trial.as_requested if self._is_fixed else trial.fastest_within_tolerance
        self._chosen = self._plain = pick(candidates)
        self._graphs_checked = {self._graph_of(inputs)}
        for name, build in self._fast_paths(inputs):
            try:
                if body := build(self._plain.body):
                    mode = trial.measured(self._plain._replace(body=body, fast_path=name))
                    if self._is_close(mode, self._plain.error if self._is_fixed else 0):
                        self._chosen = mode
                        return
            except Exception as error:  # Compilers and private operators raise nearly every type.
                if is_out_of_memory(error) and len(inputs) > 1:
                    raise
                self._warn_of_failure(name, error)

    def _fast_paths(self, inputs: Tensor) -> Iterator[tuple[str, _Builder]]:
        """Yield the fast paths that are worth trying, in order of preference."""
        network, device, setting = self._model.network, self._model.device, self._workload.compile
        if setting is True:
            yield _COMPILED, self._compiled
        if device.is_cuda:
            yield "fused kernels", partial(substituted, substitutes=network.gpu_substitutes)
        elif self._plain.is_exact:
            yield "CPU kernels", partial(substituted, substitutes=network.cpu_substitutes)
        if setting == "auto" and device.gains_by_compiling:
            yield _COMPILED, partial(self._compiled_if_it_pays, inputs)

    def _compiled(self, body: Module) -> Module:
        logger.info("Compiling %s, which can take minutes unless it is cached.", self._model.name)
        return compiled(body, self._model.network.compiled_part, self._full_batch)

    def _compiled_if_it_pays(self, inputs: Tensor, body: Module) -> Module | None:
        def run(timed: Module) -> None:
            mode = self._plain._replace(body=timed)
            self._model.compute(mode, inputs, self._is_recurring(inputs))

        if self._full_batch is None:
            return None
        # A short batch underuses the device, so it is assumed to take as long as a full one.
        batches = self._workload.samples / max(len(inputs), self._full_batch)
        gain = seconds_gained(body, run, batches, self._model.device)
        return self._compiled(body) if gain > 0 else None

    @property
    def _full_batch(self) -> int | None:
        """Return the size of a full batch, or None for clips and texts, whose shapes vary."""
        batches = self._workload.batches
        return batches.size if batches and self._model.description.sequence_axis is None else None

    def _is_recurring(self, inputs: Tensor) -> bool:
        is_long = self._workload.batches_per_shape >= _BATCHES_WORTH_TIMING
        return is_long and len(inputs) == self._full_batch

    def _graph_of(self, inputs: Tensor) -> tuple[object, ...]:
        """Return a key for the batch's compiled graph. All variable-length inputs share one key."""
        return () if self._full_batch is None else (len(inputs) == 1, *inputs.shape[1:])

    def _is_accurate_for(self, mode: Mode, inputs: Tensor) -> bool:
        """Check a compiled mode once for each graph, since each bucket may be compiled anew."""
        graph = self._graph_of(inputs)
        if mode.fast_path != _COMPILED or graph in self._graphs_checked:
            return True
        trial = Trial(self._model, inputs)
        is_close = self._is_close(trial.measured(mode), trial.measured(self._plain).error)
        self._graphs_checked.add(graph)
        return is_close

    def _is_close(self, mode: Mode, settled_error: float) -> bool:
        """Check a fast path's error. In reduced precision, twice `settled_error` also passes."""
        tolerance = FLOAT32_TOLERANCE
        if mode.precision != "float32":
            tolerance = max(precisions.TOLERANCE, 2 * settled_error)
        if math.isnan(mode.error):
            self._warn_of_failure(str(mode.fast_path), _NOT_FINITE)
        elif mode.error > tolerance:
            self._model.warn(
                f"with {mode.fast_path} is {mode.error:.1e} from plain float32, over the limit of "
                f"{tolerance:.0e}, so it runs without."
            )
        return mode.error <= tolerance

    def _warn_of_failure(self, fast_path: str, error: Exception) -> None:
        error = getattr(error, "inner_exception", error)  # Unwrap torch.compile's exception.
        cause = f"{type(error).__name__}: {first_line(error)}"
        self._model.warn(f"fails with {fast_path} ({cause}), so it runs without.")
