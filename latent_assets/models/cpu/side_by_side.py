"""Runs parts of a batch side by side, each on cores of its own.

Threads that share every product wait for each other after each one, and a transformer has
many short ones.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor, nn


class SideBySide(nn.Sequential):
    """The layers must treat each sample by itself, and may be called by several threads at once."""

    def forward(self, batch: Tensor) -> Tensor:
        threads = torch.get_num_threads()
        parts = math.gcd(len(batch), threads)
        if parts == 1:
            return self._run(batch)
        try:
            return torch.cat([*_pool(parts, threads // parts).map(self._run, batch.chunk(parts))])
        finally:
            torch.set_num_threads(threads)  # The pool's threads have changed the default.

    @torch.inference_mode()
    def _run(self, part: Tensor) -> Tensor:
        output: Tensor = nn.Sequential.forward(self, part)  # type: ignore[no-untyped-call]
        return output


@cache
def _pool(parts: int, threads_each: int) -> ThreadPoolExecutor:
    def limit_threads() -> None:
        torch.get_num_threads()  # A thread's first call takes over the default, once.
        torch.set_num_threads(threads_each)

    return ThreadPoolExecutor(parts, "model-part", limit_threads)
