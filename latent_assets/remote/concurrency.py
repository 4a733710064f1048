"""This module runs requests concurrently, so that their latencies overlap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 32


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order as `map` does, while threads compute the next few."""
    # `Executor.map` would submit every item at once. A new pool for each call is fork-safe.
    calls: deque[Future[R]] = deque()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        for item in items:
            calls.append(threads.submit(function, item))
            if len(calls) == REQUESTS_AT_ONCE:
                yield calls.popleft().result()
        while calls:
            yield calls.popleft().result()
