"""This module spreads an export's work over the cores, since one cannot keep up with a disk."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from latent_assets.cores import usable_cores
from latent_assets.remote.concurrency import map_ahead

T = TypeVar("T")
R = TypeVar("R")

# More threads would only wait for the GIL.
_MAX_THREADS = 4
_CALLS_AHEAD = 4 * _MAX_THREADS
_LARGE_BLOCK_BYTES = 31 * 2**20


@contextmanager
def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
    """Give the results in order, as `map` does, while threads compute the next few.

    No call is still running once the block has ended, so a failed export's folder can be removed.
    """
    # Once glibc has freed a block this large, it keeps the memory of smaller ones for reuse.
    # Otherwise every row's arrays get fresh pages, whose faults take longer than the export.
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
    threads = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
    try:
        yield map_ahead(threads, function, items, _CALLS_AHEAD)
    finally:
        threads.shutdown(cancel_futures=True)
