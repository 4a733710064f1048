"""The threads that write a column's files, several files at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle

LANES = 8
# Rows arrive file by file, so several files are written at once only if this holds several.
MAX_WAITING_BYTES = 512 * 2**20

Lane = ThreadPoolExecutor
"""A lane is one thread, which makes its calls in the order in which they were given."""


class Lanes:
    """Each file keeps to one lane, since Linux lets only one thread at a time write to a file.

    Only one thread at a time may use this class. A lane's thread starts with its first call.
    """

    def __init__(self) -> None:
        self._lanes = [Lane(1, f"writing-{number}") for number in range(LANES)]
        self._turns = cycle(self._lanes)
        self._calls: deque[tuple[Future[None], int]] = deque()
        self._waiting_bytes = 0

    def next_lane(self) -> Lane:
        return next(self._turns)

    def submit(self, lane: Lane, call: Callable[[], None], held_bytes: int = 0) -> None:
        """Queue a call once there is room for what it holds. An earlier call's error is raised."""
        while self._calls and (
            self._calls[0][0].done() or self._waiting_bytes + held_bytes > MAX_WAITING_BYTES
        ):
            self._wait_for_oldest()
        self._calls.append((lane.submit(call), held_bytes))
        self._waiting_bytes += held_bytes

    def wait(self) -> None:
        """Return once every call has succeeded, or raise the error of the first that failed."""
        while self._calls:
            self._wait_for_oldest()

    def close(self) -> None:
        """Drop the calls that have not begun, and wait for those that have."""
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)
        for lane in self._lanes:
            lane.shutdown()

    def _wait_for_oldest(self) -> None:
        # A call that failed stays in the queue, so that no later `wait` can succeed.
        self._calls[0][0].result()
        self._waiting_bytes -= self._calls.popleft()[1]
