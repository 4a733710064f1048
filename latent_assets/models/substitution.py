"""A variant of a network, which shares its weights and leaves it as it is."""

import copy
from collections.abc import Callable, Sequence

from torch.nn import Module

Substitute = Callable[[Module], Module | None]
"""A faster layer that gives the same values, or None if it has none for this layer."""


def sharing_weights(body: Module) -> Module:
    return copy.deepcopy(body, {id(t): t for t in (*body.parameters(), *body.buffers())})


def substituted(body: Module, substitutes: Sequence[Substitute]) -> Module | None:
    """None if no layer has a substitute."""
    variant, is_changed = sharing_weights(body), False
    for name, layer in reversed(list(variant.named_modules())):  # a layer after its parts
        if faster := next(filter(None, (substitute(layer) for substitute in substitutes)), None):
            variant.set_submodule(name, faster)
            is_changed = True
    return variant if is_changed else None
