"""This module runs requests concurrently, so that their latencies overlap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 32


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order as `map` does, while threads compute the next few."""
    # A new pool for each call is fork-safe.
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        yield from map_ahead(threads, function, items, REQUESTS_AT_ONCE)


def map_ahead(
    threads: Executor, function: Callable[[T], R], items: Iterable[T], calls_ahead: int
) -> Iterator[R]:
    """Yield the results in order. Unlike `Executor.map`, submit only `calls_ahead` at a time."""
    calls: deque[Future[R]] = deque()
    for item in items:
        calls.append(threads.submit(function, item))
        if len(calls) == calls_ahead:
            yield calls.popleft().result()
    while calls:
        yield calls.popleft().result()
