"""The pool of processes that read and decode samples, a bounded number at a time."""

import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from itertools import islice
from typing import Self

import loky

from latent_assets.errors import RunError
from latent_assets.pipeline.worker import Loaded, Request, load_samples, serve_parent
from latent_assets.recipe import ImageSettings

_MAX_AUTOMATIC_WORKERS = 32
_SAMPLES_PER_CALL = 8
_CALLS_PER_WORKER = 2


class Decoders:
    """No process starts before the first sample. With 0 workers, one thread does the work."""

    def __init__(self, settings: ImageSettings, workers: int | None) -> None:
        self._settings = settings
        self._workers = (
            min(loky.cpu_count(), _MAX_AUTOMATIC_WORKERS) if workers is None else workers
        )
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor:
            self._executor.shutdown()

    def load(self, requests: Iterable[Request]) -> Generator[Loaded, None, None]:
        """The results in the order of the requests."""
        remaining = iter(requests)
        calls: deque[Future[list[Loaded]]] = deque()
        try:
            while chunk := list(islice(remaining, _SAMPLES_PER_CALL)):
                calls.append(self._started().submit(load_samples, chunk, self._settings))
                if len(calls) > _CALLS_PER_WORKER * self._workers:
                    yield from calls.popleft().result()
            while calls:
                yield from calls.popleft().result()
        except BrokenExecutor:
            raise RunError(
                "a decoding process died, perhaps for lack of memory. Finished shards are kept. "
                "Run again, with a lower `num_workers` if it recurs."
            ) from None

    def _started(self) -> Executor:
        if self._executor is None and self._workers == 0:
            self._executor = ThreadPoolExecutor(1)
        elif self._executor is None:
            # Unlike multiprocessing, loky neither forks our threads nor reruns the user's script.
            self._executor = loky.ProcessPoolExecutor(
                self._workers,
                initializer=serve_parent,
                initargs=(os.getpid(),),
                env={"OPENBLAS_NUM_THREADS": "1"},
            )
        return self._executor
