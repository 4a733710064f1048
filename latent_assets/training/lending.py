"""Blocks of shared memory, which a worker lends to the trainer with a batch on them."""

import math
import multiprocessing
import os
import secrets
import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

HEADER_BYTES = 64
AT_HOME, LENT, LOST = range(3)

# Handing a block over takes a millisecond, so the trainer keeps some of the small ones.
_SMALL_BYTES = 4 * 2**20 + HEADER_BYTES
_MAX_KEPT, _MAX_KEPT_BYTES = 64, 48 * 2**20
# The header's words. The last two are process ids.
_STATE, _NAME, _IS_DISOWNED, _OWNER, _KEEPER = range(5)


class Block:
    """Its header tells whether another process may be using the rest."""

    def __init__(self, size: int, shared: bool) -> None:
        self.size = size
        self.is_shared = shared
        self.memory = torch.empty(HEADER_BYTES + size, dtype=torch.uint8)
        if shared:
            self.memory.share_memory_()  # type: ignore[no-untyped-call]
        self._header = _header(self.memory)
        self._header[:5] = AT_HOME, secrets.randbits(63), False, os.getpid(), 0
        self.user: weakref.ref[NDArray[np.uint8]] | None = None

    @property
    def state(self) -> int:
        return int(self._header[_STATE])

    @property
    def is_free(self) -> bool:
        return self.state == AT_HOME and (self.user is None or self.user() is None)

    def disown(self) -> None:
        self._header[_IS_DISOWNED] = True

    def lend(self, array: NDArray[Any]) -> tuple[Any, ...]:
        """How to unpickle this array, which lies at its start."""
        self._header[_STATE] = LENT
        trainer = multiprocessing.parent_process()
        is_kept = trainer is not None and self._header[_KEEPER] == trainer.pid
        memory = int(self._header[_NAME]) if is_kept else self.memory
        return _borrow, (memory, array.shape, array.dtype)


_kept: dict[int, torch.Tensor] = {}
_keeping = threading.Lock()
_forks = 0


def _after_fork(is_child: bool) -> None:
    """A child has its parent's tensors, so what was borrowed by then is never given back."""
    global _forks, _keeping
    _forks += 1
    if is_child:
        _kept.clear()
        _keeping = threading.Lock()


os.register_at_fork(
    after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)


def _header(memory: torch.Tensor) -> NDArray[np.int64]:
    return memory.numpy()[:HEADER_BYTES].view(np.int64)


def _borrow(
    memory: torch.Tensor | int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> torch.Tensor:
    if isinstance(memory, int):
        if memory not in _kept:
            raise RuntimeError("a worker can send a batch only to its parent. Send a clone.")
        memory = _kept[memory]
    elif len(memory) <= _SMALL_BYTES:
        _keep(memory)
    whole = memory.numpy()
    # The finalizer gets an array of its own, or it would keep `whole` alive.
    weakref.finalize(whole, _give_back, _header(memory), _forks).atexit = False
    return torch.from_numpy(
        whole[HEADER_BYTES:][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
    )


def _give_back(header: NDArray[np.int64], forks_then: int) -> None:
    header[_STATE] = AT_HOME if forks_then == _forks else LOST


def _keep(memory: torch.Tensor) -> None:
    """If there is room, its name is enough from now on. What cannot come again is let go."""
    with _keeping:
        for name in [name for name, kept in _kept.items() if not _may_come(_header(kept))]:
            del _kept[name]
        if len(_kept) < _MAX_KEPT and sum(map(len, [memory, *_kept.values()])) <= _MAX_KEPT_BYTES:
            header = _header(memory)
            _kept[int(header[_NAME])] = memory
            header[_KEEPER] = os.getpid()


def _may_come(header: NDArray[np.int64]) -> bool:
    if header[_IS_DISOWNED] and header[_STATE] != LENT:
        return False
    try:
        os.kill(int(header[_OWNER]), 0)  # sends nothing
    except OSError:
        return False
    return True
