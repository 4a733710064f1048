"""Runs a generator in a thread of its own, so that the stages of a pass overlap."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from queue import Empty, Queue
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class _Ended(NamedTuple):
    error: BaseException | None


def in_background(
    items: Generator[T, None, None], ahead: int, unblock: Callable[[], None] = lambda: None
) -> Generator[T, None, None]:
    """The same items and errors, made at most `ahead` early.

    Closing it early ends the thread, after `unblock` has ended whatever that may be waiting for.
    """
    queue: Queue[T | _Ended] = Queue(ahead)
    abandoned = threading.Event()

    def produce() -> None:
        error = None
        try:
            with closing(items):
                for item in items:
                    queue.put(item)
                    if abandoned.is_set():
                        break
        except BaseException as raised:
            error = raised
        queue.put(_Ended(error))

    # Profilers show the thread under the name of the generator.
    thread = threading.Thread(target=produce, name=getattr(items, "__name__", None), daemon=True)
    thread.start()
    try:
        while not isinstance(item := queue.get(), _Ended):
            yield item
        if item.error:
            raise item.error
        thread.join()
    finally:
        abandoned.set()
        if thread.is_alive():
            unblock()
        while thread.is_alive():
            with suppress(Empty):
                queue.get(timeout=0.01)
