"""This module sets torch's global switches during one of our calls, and restores them after it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# The switches belong to the process, and rows that overflowed are redone in a second thread.
_IN_USE = threading.RLock()


@contextmanager
def arithmetic(allows_tf32: bool, times_algorithms: bool) -> Iterator[None]:
    """TF32 is allowed in convolutions only, as it is by torch's default.

    With `times_algorithms`, cuDNN tries its algorithms on each new shape and keeps the fastest.
    """
    backends = torch.backends
    # The older `allow_tf32` cannot be read once a program has set one of these.
    switches = [
        (backends.cudnn.conv, "fp32_precision", "tf32" if allows_tf32 else "ieee"),  # type: ignore[attr-defined]
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn, "benchmark", times_algorithms),
    ]
    with _IN_USE, ExitStack() as restoring:
        for owner, name, value in switches:
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
