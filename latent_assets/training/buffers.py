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

from latent_assets.training.lending import AT_HOME, HEADER_BYTES, LOST, Block

_MIN_BLOCK_BYTES = 2**16
_MAX_BLOCKS = 32


class _Pool:
    def __init__(self) -> None:
        self._blocks: deque[Block] = deque()
        self._lock = threading.Lock()

    def take(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            for lost in [block for block in self._blocks if block.state == LOST]:
                self._blocks.remove(lost)
                lost.disown()
            free = [block for block in self._blocks if block.is_free]
            block = next((block for block in free if size <= block.size < 2 * size), None)
            if block is None:
                block = Block(size, shared=get_worker_info() is not None)
            else:
                self._blocks.remove(block)
            self._blocks.append(block)  # so that the longest unused is the one to be forgotten
            if len(self._blocks) > _MAX_BLOCKS:
                self._blocks.popleft().disown()
            # Every view of this array keeps it alive, as does every tensor on such a view.
            whole = block.memory.numpy()
            block.user = weakref.ref(whole)
            return whole[HEADER_BYTES:][:size]

    def lend(self, array: NDArray[Any]) -> tuple[Any, ...] | None:
        """How to unpickle this array, unless it starts no shared block that is at home."""
        with self._lock:
            for block in self._blocks:
                is_its = block.memory.data_ptr() + HEADER_BYTES == array.ctypes.data
                if is_its and block.is_shared and block.state == AT_HOME:
                    return block.lend(array)
        return None


_pool = _Pool()


def _start_anew() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_anew)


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
    if tensor.is_contiguous() and (loan := _pool.lend(array)):
        return loan
    # For a small tensor, a copy through the pipe is quicker than handing over a file descriptor.
    return torch.from_numpy, (array.copy(),)


ForkingPickler.register(_Outgoing, _send)
