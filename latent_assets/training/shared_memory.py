"""This module gives batches reusable memory, and sends them to the trainer without a copy.

torch would put each batch into fresh shared memory. That costs a page fault for every 4 kB, which
is several times the cost of reading the rows. Here a worker reads into a block from its pool, and
sends the block to the trainer. The trainer releases the block once no tensor references it.
"""

import math
import multiprocessing
import os
import secrets
import threading
import weakref
from collections import deque
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import get_worker_info

# A block starts with a header of int64 words, through which the two processes communicate.
_HEADER_BYTES = 64
_STATE, _ID, _IS_EVICTED, _WORKER_PID, _CACHING_PID = range(5)
# A block is never released if the trainer forked while it held the block.
_RELEASED, _SENT, _NEVER_RELEASED = range(3)

_MIN_BLOCK_BYTES = 2**16
_MAX_POOLED = 32
# Passing a block's file descriptor takes a millisecond, so the trainer caches some small blocks.
_MAX_CACHED_BLOCK_BYTES = 4 * 2**20 + _HEADER_BYTES
_MAX_CACHED, _MAX_CACHED_BYTES = 64, 48 * 2**20

_pool: deque["_Block"] = deque()
"""The pool holds the blocks that this process has allocated, least recently used first."""
_cache: dict[int, torch.Tensor] = {}
"""The trainer keeps these blocks of its workers mapped, by id."""
_lock = threading.Lock()
_forks = 0


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array. A large one lies in a block, which a worker can send."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_BLOCK_BYTES:
        return np.empty(shape, dtype)
    with _lock:
        block = _take_block(size)
        # Every view of this array keeps it alive, as does every tensor on such a view.
        whole = block.memory.numpy()
        block.array = weakref.ref(whole)
    return np.ndarray(shape, dtype, buffer=whole, offset=_HEADER_BYTES)


def as_sendable_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Return a tensor on this array. If a worker sends it, the trainer gets an ordinary tensor."""
    tensor = torch.from_numpy(array)
    return tensor if get_worker_info() is None else tensor.as_subclass(_SendableTensor)


class _Block:
    """A block is free once the trainer has released it and this process has no array on it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.is_shared = get_worker_info() is not None
        self.memory = torch.empty(_HEADER_BYTES + size, dtype=torch.uint8)
        if self.is_shared:
            self.memory.share_memory_()  # type: ignore[no-untyped-call]
        self.header = _header(self.memory)
        self.header[:5] = _RELEASED, secrets.randbits(63), False, os.getpid(), 0
        self.array: weakref.ref[NDArray[np.uint8]] | None = None

    @property
    def is_free(self) -> bool:
        return self.header[_STATE] == _RELEASED and (self.array is None or self.array() is None)


class _SendableTensor(torch.Tensor):
    """multiprocessing pickles a tensor of this class with `_send`."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()


def _header(memory: torch.Tensor) -> NDArray[np.int64]:
    return memory.numpy()[:_HEADER_BYTES].view(np.int64)


def _take_block(size: int) -> _Block:
    """Return a free block of the pool that is less than twice this size, or add a new one."""
    for lost in [block for block in _pool if block.header[_STATE] == _NEVER_RELEASED]:
        _pool.remove(lost)
        lost.header[_IS_EVICTED] = True
    block = next((one for one in _pool if size <= one.size < 2 * size and one.is_free), None)
    if block:
        _pool.remove(block)
    _pool.append(block or _Block(size))
    if len(_pool) > _MAX_POOLED:
        _pool.popleft().header[_IS_EVICTED] = True
    return _pool[-1]


def _send(tensor: _SendableTensor) -> tuple[Any, ...]:
    """Pickle a tensor by reference if it begins at a shared block's start, or else by value."""
    array, trainer = tensor.detach().numpy(), multiprocessing.parent_process()
    address = tensor.data_ptr()
    with _lock:
        for block in _pool:
            header = block.header
            is_match = block.memory.data_ptr() + _HEADER_BYTES == address and tensor.is_contiguous()
            if is_match and block.is_shared and header[_STATE] == _RELEASED:
                header[_STATE] = _SENT
                is_cached = trainer is not None and header[_CACHING_PID] == trainer.pid
                memory = int(header[_ID]) if is_cached else block.memory
                return _receive, (memory, array.shape, array.dtype)
    # For a small tensor, a copy through the pipe is quicker than passing a file descriptor.
    return torch.from_numpy, (array.copy(),)


def _receive(memory: torch.Tensor | int, shape: tuple[int, ...], dtype: DTypeLike) -> torch.Tensor:
    """Unpickle a tensor in the trainer. `memory` is a worker's block, or the id of a cached one."""
    if isinstance(memory, int):
        if memory not in _cache:
            raise RuntimeError("a worker can send a batch only to its parent. Send a clone.")
        memory = _cache[memory]
    elif len(memory) <= _MAX_CACHED_BLOCK_BYTES:
        _add_to_cache(memory)
    whole = memory.numpy()
    # The finalizer gets an array of its own, or it would keep `whole` alive.
    weakref.finalize(whole, _release, _header(memory), _forks).atexit = False
    return torch.from_numpy(np.ndarray(shape, dtype, buffer=whole, offset=_HEADER_BYTES))


def _release(header: NDArray[np.int64], forks_at_receipt: int) -> None:
    # A child that was forked in the meantime has the trainer's tensors, and may still read them.
    header[_STATE] = _RELEASED if forks_at_receipt == _forks else _NEVER_RELEASED


def _add_to_cache(memory: torch.Tensor) -> None:
    """Cache a block if there is room, so that its worker can later send only its id."""
    with _lock:
        for stale in [key for key, block in _cache.items() if not _may_be_sent(_header(block))]:
            del _cache[stale]
        total = len(memory) + sum(map(len, _cache.values()))
        if len(_cache) < _MAX_CACHED and total <= _MAX_CACHED_BYTES:
            header = _header(memory)
            _cache[int(header[_ID])] = memory
            header[_CACHING_PID] = os.getpid()


def _may_be_sent(header: NDArray[np.int64]) -> bool:
    """Return whether the block's worker is alive, and the block is still pooled or in flight."""
    if header[_IS_EVICTED] and header[_STATE] != _SENT:
        return False
    try:
        os.kill(int(header[_WORKER_PID]), 0)  # Signal 0 only checks that the process exists.
    except OSError:
        return False
    return True


def _count_fork() -> None:
    global _forks
    _forks += 1


def _reset_in_child() -> None:
    global _lock
    _count_fork()
    _lock = threading.Lock()
    _pool.clear()
    _cache.clear()


os.register_at_fork(after_in_parent=_count_fork, after_in_child=_reset_in_child)
ForkingPickler.register(_SendableTensor, _send)
