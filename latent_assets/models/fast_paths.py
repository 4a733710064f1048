"""This module makes faster copies of a network by casting, replacing layers or compiling.

A copy shares the original's weights where it can, and leaves the original as it is.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module, Parameter

from latent_assets.models import host
from latent_assets.models.device import Device, Seconds

# These numbers are estimates. `make gpu-check` shows the gain and the start-up time on a GPU.
SHARE_SAVED = 0.4
"""Compiling saves this fraction of the time spent outside convolutions and linear layers."""
SECONDS_TO_START = 15.0
SECONDS_PER_PRODUCT = 0.3

Substitute = Callable[[Module], Module | None]
"""A substitute returns a faster layer with the same values, or None if it has none."""


def sharing_weights(body: Module) -> Module:
    return copy.deepcopy(body, {id(t): t for t in (*body.parameters(), *body.buffers())})


def in_type(body: Module, dtype: torch.dtype, kept: Sequence[str]) -> Module:
    """Return a copy in `dtype`. The submodules in `kept` share the original's float32 weights."""
    copies: dict[int, Any] = {id(t): t for n in kept for t in body.get_submodule(n).parameters()}
    for tensor in (*body.parameters(), *body.buffers()):
        if tensor.is_floating_point() and id(tensor) not in copies:
            cast = tensor.to(dtype)
            copies[id(tensor)] = Parameter(cast, False) if isinstance(tensor, Parameter) else cast
    return copy.deepcopy(body, copies)


def substituted(body: Module, substitutes: Sequence[Substitute]) -> Module | None:
    """Return a copy with faster layers, or None if no layer has a substitute."""
    if not substitutes:
        return None
    faster_body, is_changed = sharing_weights(body), False
    # Reverse order visits children first, so a parent's substitute can build on theirs.
    for name, layer in reversed(list(faster_body.named_modules())):
        if substitute := next(filter(None, (find(layer) for find in substitutes)), None):
            faster_body.set_submodule(name, substitute)
            is_changed = True
    return faster_body if is_changed else None


def seconds_gained(
    body: Module, run: Callable[[Module], object], batches: float, device: Device
) -> float:
    """Estimate the net seconds that compiling the body would save over `batches` batches.

    The compiler fuses the operations between convolutions and matrix multiplications, and leaves
    those two unchanged. So the gain is estimated from the time between them, and the compile time
    from their number. `run` calls a network on one batch.
    """
    running: list[Callable[[], Seconds]] = []
    products: list[Seconds] = []
    watched = sharing_weights(body)
    for layer in watched.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            layer.register_forward_pre_hook(lambda *_: running.append(device.stopwatch()))
            layer.register_forward_hook(lambda *_: products.append(running.pop()()))
    run(body)  # The first call also picks and loads kernels.
    stop = device.stopwatch()
    run(watched)
    whole = stop()
    between = whole() - sum(seconds() for seconds in products)
    return SHARE_SAVED * between * batches - SECONDS_TO_START - SECONDS_PER_PRODUCT * len(products)


def compiled(body: Module, part: str, batch_size: int | None) -> Module:
    """Return a copy in which the submodule `part` is compiled, or all of it if `part` is empty.

    `batch_size` is the size of a full batch, or None if the samples vary in shape.
    """
    host.keep_compiled_code()
    faster_body = sharing_weights(body)
    chosen = faster_body.get_submodule(part)
    # A list of layers is never called itself, so each of its layers is compiled.
    for module in chosen if isinstance(chosen, nn.ModuleList) else [chosen]:
        module.compile()
    return _ForAnyBatchSize(faster_body, body) if batch_size and batch_size > 1 else faster_body


class _ForAnyBatchSize(Module):
    """This layer runs a batch of one eagerly, as that size would trigger a recompilation."""

    def __init__(self, compiled: Module, plain: Module) -> None:
        super().__init__()
        self.compiled, self.plain = compiled, plain

    def forward(self, batch: Tensor) -> Any:
        if len(batch) > 1:
            batch = batch.clone()  # A view of another tensor would trigger a recompilation.
            torch._dynamo.maybe_mark_dynamic(batch, 0)
        return (self.compiled if len(batch) > 1 else self.plain)(batch)
