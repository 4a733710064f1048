"""The processes that read and decode samples, a bounded number at a time.

Each has a socket of its own, so the death of either side shows as the end of a stream. The usual
process pools share one pipe, and hang for good if a worker is killed while writing to it.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Self

from latent_assets.errors import RunError
from latent_assets.media import Loader
from latent_assets.pipeline import worker
from latent_assets.pipeline.worker import Loaded, Request

_MAX_AUTOMATIC_WORKERS = 32
_CALLS_PER_WORKER = 2


class Decoders:
    """A thread tends each process, which starts when first needed. 0 workers means no process."""

    def __init__(self, loader: Loader, workers: int | None) -> None:
        self._loader = loader
        self._workers = min(_cores(), _MAX_AUTOMATIC_WORKERS) if workers is None else workers
        self._threads = ThreadPoolExecutor(max(self._workers, 1))
        self._processes: dict[int, _Process] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()  # frees a thread that waits for it
        self._threads.shutdown()
        for process in self._processes.values():
            process.close()

    def load(self, requests: Iterable[Request]) -> Generator[Loaded, None, None]:
        """The results in the order of the requests."""
        remaining = iter(requests)
        calls: deque[Future[list[Loaded]]] = deque()
        while chunk := list(islice(remaining, self._loader.samples_per_call)):
            calls.append(self._threads.submit(self._load_chunk, chunk))
            if len(calls) > _CALLS_PER_WORKER * self._workers:
                yield from calls.popleft().result()
        while calls:
            yield from calls.popleft().result()

    def _load_chunk(self, chunk: list[Request]) -> list[Loaded]:
        if not self._workers:
            return worker.load_samples(chunk, self._loader)
        thread = threading.get_ident()
        if thread not in self._processes:
            self._processes[thread] = _Process()
        return self._processes[thread].load(chunk, self._loader)


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._stream = ours.makefile("rwb")
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"import {worker.__name__} as w; w.serve()"],
                stdin=theirs.fileno(),
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # leaves Ctrl-C to us
            )

    def load(self, chunk: list[Request], loader: Loader) -> list[Loaded]:
        try:
            pickle.dump((chunk, loader), self._stream, pickle.HIGHEST_PROTOCOL)
            self._stream.flush()
            answer: list[Loaded] | Exception = pickle.load(self._stream)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RunError(
                "a decoding process died, perhaps for lack of memory, on one of the samples from "
                f"{chunk[0].sample.key} to {chunk[-1].sample.key}. Finished shards are kept. "
                "Run again, with a lower `num_workers` if it recurs."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):  # a request may be left unsent
            self._stream.close()


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
