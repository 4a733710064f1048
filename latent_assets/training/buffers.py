"""Memory for batches, used again once nothing refers to it.

Fresh memory costs a page fault for every 4 kB, and for shared memory that is several times the
cost of reading the rows. So a worker lends the trainer a block, and takes it back when the last
tensor on it is gone.
"""

import math
import os
import threading
import weakref
from collections import deque
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import get_worker_info

_MIN_BLOCK_BYTES = 2**16
_MAX_BLOCKS = 32
_HEADER_BYTES = 64
_AT_HOME, _LENT, _LOST = range(3)


class _Block:
    """The first byte of its memory tells whether another process may be using the rest."""

    def __init__(self, size: int, shared: bool) -> None:
        self.size = size
        self.is_shared = shared
        self.memory = torch.empty(_HEADER_BYTES + size, dtype=torch.uint8)
        if shared:
            self.memory.share_memory_()  # type: ignore[no-untyped-call]
        self.state = self.memory.numpy()[:1]
        self.state[0] = _AT_HOME
        self.user: weakref.ref[NDArray[np.uint8]] | None = None

    @property
    def is_free(self) -> bool:
        return self.state[0] == _AT_HOME and (self.user is None or self.user() is None)


class _Pool:
    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque(maxlen=_MAX_BLOCKS)
        self._lock = threading.Lock()

    def take(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            for lost in [block for block in self._blocks if block.state[0] == _LOST]:
                self._blocks.remove(lost)
            free = [block for block in self._blocks if block.is_free]
            block = next((block for block in free if size <= block.size < 2 * size), None)
            if block is None:
                block = _Block(size, shared=get_worker_info() is not None)
            else:
                self._blocks.remove(block)
            self._blocks.append(block)  # so that the longest unused is the one to be forgotten
            # Every view of this array keeps it alive, as does every tensor on such a view.
            whole = block.memory.numpy()
            block.user = weakref.ref(whole)
            return whole[_HEADER_BYTES:][:size]

    def lend(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The shared memory that starts with this tensor, unless there is none to lend."""
        with self._lock:
            for block in self._blocks:
                is_its = block.memory.data_ptr() + _HEADER_BYTES == tensor.data_ptr()
                if is_its and block.is_shared and block.state[0] == _AT_HOME:
                    block.state[0] = _LENT
                    return block.memory
        return None


_pool = _Pool()
_forks = 0


def _after_fork(is_child: bool) -> None:
    """A child has its parent's tensors, so what was borrowed by then is never given back."""
    global _forks, _pool
    _forks += 1
    if is_child:
        _pool = _Pool()


os.register_at_fork(
    after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_BLOCK_BYTES:
        return np.empty(shape, dtype)
    return _pool.take(size).view(dtype).reshape(shape)


def for_the_trainer(array: NDArray[Any]) -> torch.Tensor:
    """A tensor on this array. From a worker, it arrives as an ordinary one."""
    tensor = torch.from_numpy(array)
    return tensor if get_worker_info() is None else tensor.as_subclass(_Outgoing)


class _Outgoing(torch.Tensor):
    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()


def _send(tensor: _Outgoing) -> tuple[Any, ...]:
    array = tensor.detach().numpy()
    if tensor.is_contiguous() and (memory := _pool.lend(tensor)) is not None:
        return _borrow, (memory, array.shape, array.dtype)
    # For a small tensor, a copy through the pipe is quicker than handing over a file descriptor.
    return torch.from_numpy, (array.copy(),)


def _borrow(memory: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    whole = memory.numpy()
    # The finalizer gets an array of its own, or it would keep `whole` alive.
    weakref.finalize(whole, _give_back, memory.numpy(), _forks).atexit = False
    return torch.from_numpy(
        whole[_HEADER_BYTES:][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
    )


def _give_back(memory: NDArray[np.uint8], forks_then: int) -> None:
    memory[0] = _AT_HOME if forks_then == _forks else _LOST


ForkingPickler.register(_Outgoing, _send)
