"""Unpickles a checkpoint without running its code.

torch's own safe mode refuses a file that also holds a run's arguments or callbacks, as many
published ones do. Here nothing is imported: whatever is not a tensor becomes an inert stand-in.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

# Harmless as stand-ins too, but no honest checkpoint names them, and its user should know.
_HOSTILE = ("os.", "posix.", "nt.", "subprocess.", "builtins.exec", "builtins.eval")


class _Inert(dict[object, object]):
    """Takes whatever a pickle does to an object, a mapping, a list or a set."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    def _ignore(self, _: object) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


def inert_unpickler(rebuild_tensor: Callable[..., object]) -> type[pickle.Unpickler]:
    """`rebuild_tensor` takes a storage, an offset, a shape, strides and more."""
    known = {
        "collections.OrderedDict": OrderedDict,
        "torch._utils._rebuild_tensor_v2": lambda *arguments: rebuild_tensor(*arguments),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            full_name = f"{module}.{name}".replace("__builtin__", "builtins")
            if full_name.startswith(_HOSTILE):
                raise pickle.UnpicklingError(f"it would run {full_name}")
            return known.get(full_name, _Inert)

    return Unpickler
