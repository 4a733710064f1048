"""The decode stage loads samples in a pool of subprocesses, and restarts any worker that dies."""

import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from typing import Self

from latent_assets.cores import usable_cores
from latent_assets.errors import RunError, SourceError, get_logger
from latent_assets.media import Loader
from latent_assets.media.loading import MEMORY_FIX, DecodeRequest, LoadedSample, load_samples
from latent_assets.processes import DiedError, Process

logger = get_logger(__name__)

_WORKER_MODULE = "latent_assets.media.loading"
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # glibc then reuses the memory of one call for the next, which saves its page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}
_MAX_AUTOMATIC_WORKERS = 32
_CALLS_PER_WORKER = 2
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class DecodePool:
    """The pool starts its worker processes lazily, and drives each from a dedicated thread.

    With 0 workers, one thread decodes in this process.
    """

    def __init__(self, loader: Loader, workers: int | None, cores: int | None = None) -> None:
        self._loader = loader
        automatic = min(cores or usable_cores(), _MAX_AUTOMATIC_WORKERS)
        self.workers = automatic if workers is None else workers
        self._threads = ThreadPoolExecutor(max(self.workers, 1), "decoding")
        self._processes: dict[int, Process] = {}
        self._is_closing = False
        self._starting = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()
        self._threads.shutdown()
        for process in self._processes.values():
            process.close()

    def abort(self) -> None:
        """Make every `load` fail, even one that waits for a process that is stuck."""
        with self._starting:
            self._is_closing = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()

    def load(
        self, requests: Iterable[DecodeRequest | LoadedSample]
    ) -> Generator[LoadedSample, None, None]:
        """Load the samples in order. Samples that are already loaded are yielded unchanged."""
        remaining = iter(requests)
        calls: deque[Future[list[LoadedSample]]] = deque()
        while chunk := list(islice(remaining, self._loader.samples_per_call)):
            calls.append(self._threads.submit(self._load_chunk, chunk))
            if len(calls) > _CALLS_PER_WORKER * self.workers:
                yield from calls.popleft().result()
        while calls:
            yield from calls.popleft().result()

    def _load_chunk(self, chunk: list[DecodeRequest | LoadedSample]) -> list[LoadedSample]:
        requests = [item for item in chunk if isinstance(item, DecodeRequest)]
        try:
            results = iter(self._call(requests))
        except DiedError:
            logger.warning("A decoding process died. A new one takes its samples one by one.")
            results = map(self._load_alone, requests)
        return [next(results) if isinstance(item, DecodeRequest) else item for item in chunk]

    def _load_alone(self, request: DecodeRequest, attempts: int = 2) -> LoadedSample:
        """Retry one sample after a worker has died. It is blamed only if two more workers die."""
        try:
            return self._call([request])[0]
        except DiedError as death:
            if attempts > 1:
                return self._load_alone(request, attempts - 1)
            key, cause = request.sample.key, -(death.exit_code or 0)
        if cause in _CRASHES:
            reason = f"it crashes the decoder: {signal.Signals(cause).name}"
            return LoadedSample.of(request.sample, rejection=reason)
        if cause > 0:
            raise SourceError(
                f"each process that decodes {key} is killed, perhaps for lack of memory. "
                f"{MEMORY_FIX}"
            )
        raise RunError(
            f"the decoding processes keep exiting with the code {-cause}. Finished shards are "
            "kept. Check the installation, or set `num_workers: 0`."
        )

    def _call(self, requests: list[DecodeRequest]) -> list[LoadedSample]:
        if not (self.workers and requests):
            return load_samples(requests, self._loader)
        thread = threading.get_ident()
        with self._starting:
            if thread not in self._processes and not self._is_closing:
                self._processes[thread] = Process(_WORKER_MODULE, _WORKER_ENVIRONMENT)
        try:
            if not self._is_closing:
                self._processes[thread].send((requests, self._loader))
                answer: list[LoadedSample] | Exception = self._processes[thread].receive()
                if isinstance(answer, Exception):
                    raise answer
                return answer
        except DiedError:
            if not self._is_closing:
                self._processes.pop(thread).close()
                raise
        raise CancelledError
