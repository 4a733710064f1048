"""Hides the latency of requests behind each other."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 32


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, a bounded number ahead. Its threads are new, so a fork does them no harm."""
    calls: deque[Future[R]] = deque()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        for item in items:
            calls.append(threads.submit(function, item))
            if len(calls) == REQUESTS_AT_ONCE:
                yield calls.popleft().result()
        while calls:
            yield calls.popleft().result()
