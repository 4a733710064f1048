"""A variant of a network, which shares its weights and leaves it as it is."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Module, Parameter

Substitute = Callable[[Module], Module | None]
"""A faster layer that gives the same values, or None if it has none for this layer."""


def sharing_weights(body: Module) -> Module:
    return copy.deepcopy(body, {id(t): t for t in (*body.parameters(), *body.buffers())})


def in_type(body: Module, dtype: torch.dtype, kept: Sequence[str]) -> Module:
    """The submodules named in `kept` stay as they are. No weight is ever copied in float32."""
    copies: dict[int, Any] = {id(t): t for n in kept for t in body.get_submodule(n).parameters()}
    for tensor in (*body.parameters(), *body.buffers()):
        if tensor.is_floating_point() and id(tensor) not in copies:
            cast = tensor.to(dtype)
            copies[id(tensor)] = Parameter(cast, False) if isinstance(tensor, Parameter) else cast
    return copy.deepcopy(body, copies)


def substituted(body: Module, substitutes: Sequence[Substitute]) -> Module | None:
    """None if no layer has a substitute."""
    if not substitutes:
        return None
    variant, is_changed = sharing_weights(body), False
    for name, layer in reversed(list(variant.named_modules())):  # a layer after its parts
        if faster := next(filter(None, (substitute(layer) for substitute in substitutes)), None):
            variant.set_submodule(name, faster)
            is_changed = True
    return variant if is_changed else None
