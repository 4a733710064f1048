"""`torch.compile`: whether it pays, one graph for batches of all sizes, and a lasting cache."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import Module

from latent_assets.models.device import Device, Seconds
from latent_assets.models.substitution import sharing_weights

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

# These three are estimates. `make gpu-check` shows the gain and the start-up time on a real GPU.
SHARE_SAVED = 0.4
"""The compiler saves this share of the time that a model spends outside its products."""
SECONDS_TO_START = 15.0
SECONDS_PER_PRODUCT = 0.3


def seconds_gained(
    body: Module, run: Callable[[Module], object], batches: float, device: Device
) -> float:
    """Estimate how much sooner that many batches would end if the body were compiled first.

    The compiler fuses what lies between convolutions and matrix products, and leaves those as
    they are. So the gain follows from the time between them, and the cost from their number.
    `run` calls a network on one batch.
    """
    running: list[Callable[[], Seconds]] = []
    products: list[Seconds] = []
    watched = sharing_weights(body)
    for layer in watched.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_pre_hook(lambda *_: running.append(device.stopwatch()))
            layer.register_forward_hook(lambda *_: products.append(running.pop()()))
    run(body)  # The first call also picks and loads kernels.
    stop = device.stopwatch()
    run(watched)
    whole = stop()
    between = whole() - sum(seconds() for seconds in products)
    return SHARE_SAVED * between * batches - SECONDS_TO_START - SECONDS_PER_PRODUCT * len(products)


def compiled(body: Module, part: str, batch_size: int | None) -> Module:
    """`part` names the submodule to compile, or is empty for the whole.

    `batch_size` is that of a full batch, or None if samples seldom share one.
    """
    _keep_cache()
    variant = sharing_weights(body)
    variant.get_submodule(part).compile()
    return _ForAnyBatchSize(variant, body) if batch_size and batch_size > 1 else variant


class _ForAnyBatchSize(Module):
    """A lone sample would need a graph of its own, so the plain body takes it."""

    def __init__(self, compiled: Module, plain: Module) -> None:
        super().__init__()
        self.compiled, self.plain = compiled, plain

    def forward(self, batch: Tensor) -> Tensor:
        if len(batch) > 1:
            batch = batch.clone()  # A view of another tensor would get its own graph.
            torch._dynamo.maybe_mark_dynamic(batch, 0)
        output: Tensor = (self.compiled if len(batch) > 1 else self.plain)(batch)
        return output


def _keep_cache() -> None:
    """torch's own place is among the temporary files, which a reboot or a Slurm job loses."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler sets the variable, so its presence does not show a user's choice.
    if os.environ.get(_CACHE_VARIABLE) in (None, default_cache_dir()):
        with suppress(OSError, RuntimeError):  # a home may be absent or read-only
            caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := caches / "latent-assets" / "compiled").mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[_CACHE_VARIABLE] = str(folder)
