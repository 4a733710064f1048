"""Runs one loaded model on batches, in a precision that has been checked."""

import copy
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.errors import ModelError, abridge
from latent_assets.models.contract import Encoded, Model
from latent_assets.models.device import Device
from latent_assets.models.memory import BatchLimit, is_out_of_memory
from latent_assets.models.storing import to_stored
from latent_assets.models.summaries import summarize
from latent_assets.recipe import Precision, StoredType
from latent_assets.statistics import ChannelStats

logger = logging.getLogger(__name__)

AUTO_TOLERANCE = 1e-2


class Runner:
    def __init__(
        self,
        model: Model,
        device: Device,
        precision: Precision,
        storage: StoredType,
        compiled: bool = False,
    ) -> None:
        self._description = model.description
        self._name = model.description.conventions["model"]
        self._device = device
        self._storage = storage
        network = model.load()
        self._to_compile = network.compiled_part if compiled else None
        try:
            self._prepare = network.prepare.to(device.torch_device)
            body = network.body.to(device.torch_device, memory_format=device.memory_format)  # type: ignore[call-overload]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                f"the weights of {self._name} do not fit in the free memory of {device.name}. "
                "End what else uses it, or encode one asset at a time."
            ) from None
        # float32 takes twice the memory, so a batch that fitted may not when it is redone.
        self._redo_limit = BatchLimit()
        # The float32 body stays loaded, to redo a batch on which half precision overflows.
        self._bodies: dict[torch.dtype, torch.nn.Module] = {torch.float32: body}
        self._dtype: torch.dtype | None = None if precision == "auto" else getattr(torch, precision)

    def start(self, inputs: torch.Tensor, keys: Sequence[str]) -> Callable[[], Encoded]:
        """Queue a batch from `Device.upload`. The function returned waits for its result."""
        if self._dtype is None:
            self._dtype = self._choose_dtype(inputs)
        dtype = self._dtype
        if self._to_compile is not None:
            self._body(dtype).get_submodule(self._to_compile).compile()
            self._to_compile = None
        wait = self._launch(inputs, dtype)

        def redo(part: slice) -> Encoded:
            encoded, *finite = self._launch(inputs[part], torch.float32)()
            self._refuse_non_finite(keys[part], *finite)
            return encoded

        def finish() -> Encoded:
            encoded, computed_finite, stored_finite = wait()
            if dtype != torch.float32 and not stored_finite.all():
                logger.warning(
                    "%s overflowed in %s; a batch is redone in float32.", self._name, dtype
                )
                return Encoded.joined(self._redo_limit.in_parts(redo, keys))
            self._refuse_non_finite(keys, computed_finite, stored_finite)
            return encoded

        return finish

    @torch.inference_mode()
    def output_shape(self, inputs: torch.Tensor) -> tuple[int, ...]:
        """Of one sample. Unlike `start`, it bases no choice on these inputs."""
        return tuple(self._forward(inputs, torch.float32).shape[1:])

    @torch.inference_mode()
    def _launch(
        self, inputs: torch.Tensor, dtype: torch.dtype
    ) -> Callable[[], tuple[Encoded, NDArray[np.bool_], NDArray[np.bool_]]]:
        computed = self._forward(inputs, dtype)
        stored, values = to_stored(computed, self._storage)
        count, mean, deviations = summarize(values, self._description)
        download = self._device.download(
            stored, mean, deviations, _finite_rows(computed), _finite_rows(values)
        )

        def wait() -> tuple[Encoded, NDArray[np.bool_], NDArray[np.bool_]]:
            values, mean, deviations, computed_finite, stored_finite = download()
            stats = ChannelStats(count, mean, deviations)
            precision = str(dtype).removeprefix("torch.")
            return Encoded(values, stats, precision), computed_finite, stored_finite

        return wait

    def _body(self, dtype: torch.dtype) -> torch.nn.Module:
        if dtype not in self._bodies:
            self._bodies[dtype] = copy.deepcopy(self._bodies[torch.float32]).to(dtype)
        return self._bodies[dtype]

    def _forward(self, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        try:
            output: torch.Tensor = self._body(dtype)(self._prepare(inputs).to(dtype))
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"cannot compile {self._name} ({cause}). Run without `compile`."
            ) from error
        return output

    @torch.inference_mode()
    def _choose_dtype(self, inputs: torch.Tensor) -> torch.dtype:
        """The first half type that is close enough to float32 on these inputs, if any is."""
        exact = None
        for dtype in self._device.half_types():
            exact = self._forward(inputs, torch.float32) if exact is None else exact
            error = self._relative_error(self._forward(inputs, dtype).float(), exact)
            logger.info("%s in %s is %.1e from float32.", self._name, dtype, error)
            if error <= AUTO_TOLERANCE:
                return dtype
            del self._bodies[dtype]
        return torch.float32

    def _relative_error(self, approximate: torch.Tensor, exact: torch.Tensor) -> float:
        # Log-variances are large and nearly constant, and would hide an error in the means.
        parts = 2 if self._description.is_posterior else 1
        pairs = zip(approximate.chunk(parts, 1), exact.chunk(parts, 1), strict=True)
        return torch.stack([torch.dist(a, b) / b.norm() for a, b in pairs]).max().item()

    def _refuse_non_finite(
        self, keys: Sequence[str], computed: NDArray[np.bool_], stored: NDArray[np.bool_]
    ) -> None:
        def failing(finite: NDArray[np.bool_]) -> str:
            return abridge(key for key, fine in zip(keys, finite, strict=True) if not fine)

        if not computed.all():
            raise ModelError(
                f"{self._name} gives NaN or infinity even in float32, for {failing(computed)}. "
                "Check its weights."
            )
        if not stored.all():
            raise ModelError(
                f"{self._name} gives values too large for {self._storage}, for {failing(stored)}. "
                "Set `storage: float32`."
            )


def _finite_rows(values: torch.Tensor) -> torch.Tensor:
    return values.isfinite().flatten(1).all(1)
