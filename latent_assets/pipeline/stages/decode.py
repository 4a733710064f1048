"""The decode stage loads samples in a pool of subprocesses, and restarts any worker that dies."""

import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Self

from latent_assets.cores import usable_cores
from latent_assets.errors import RunError, SourceError, get_logger
from latent_assets.media.contract import ClipLoader, Loader
from latent_assets.media.loading import MEMORY_FIX, DecodeRequest, LoadedSample, load_in_parts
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
# A video's decoder has threads of its own, and each worker holds a few clips.
_MAX_AUTOMATIC_WORKERS_FOR_CLIPS = 8
_CALLS_PER_WORKER = 2
_MAX_BYTES_AHEAD = 64 * 2**20
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


_Part = list[LoadedSample]


class _Call:
    """A call passes a worker's parts on. The worker waits while too many of them are unread."""

    def __init__(self) -> None:
        self._parts: deque[tuple[_Part, int]] = deque()
        self._changed = threading.Condition()
        self._outcome: Future[None] | None = None
        self._is_abandoned = False

    def put(self, part: _Part) -> None:
        size = sum(array.nbytes for sample in part for array in sample.arrays.values())
        with self._changed:
            self._changed.wait_for(self._has_room)
            if self._is_abandoned:
                raise CancelledError
            self._parts.append((part, size))
            self._changed.notify_all()

    def end(self, outcome: Future[None]) -> None:
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[LoadedSample]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._parts or self._outcome)
                if not self._parts:
                    break
                part, _ = self._parts.popleft()
                self._changed.notify_all()
            yield from part
        assert self._outcome
        self._outcome.result()

    def _has_room(self) -> bool:
        return self._is_abandoned or sum(size for _, size in self._parts) < _MAX_BYTES_AHEAD


class DecodePool:
    """The pool starts its worker processes lazily, and drives each from a dedicated thread.

    With 0 workers, one thread decodes in this process.
    """

    def __init__(self, loader: Loader, workers: int | None, cores: int | None = None) -> None:
        self._loader = loader
        self._gives_clips = isinstance(loader, ClipLoader)
        most = _MAX_AUTOMATIC_WORKERS_FOR_CLIPS if self._gives_clips else _MAX_AUTOMATIC_WORKERS
        automatic = min(cores or usable_cores(), most)
        self.workers = automatic if workers is None else workers
        self._threads = ThreadPoolExecutor(max(self.workers, 1), "decoding")
        self._processes: dict[int, Process] = {}
        self._calls: set[_Call] = set()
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
        for call in list(self._calls):
            call.abandon()
        for process in list(self._processes.values()):
            process.kill()

    def load(
        self, requests: Iterable[DecodeRequest | LoadedSample]
    ) -> Generator[LoadedSample, None, None]:
        """Load the samples in order. Samples that are already loaded are yielded unchanged."""
        remaining, calls = iter(requests), deque[_Call]()

        def take_oldest() -> Iterator[LoadedSample]:
            yield from calls[0]
            self._calls.discard(calls.popleft())

        try:
            while chunk := list(islice(remaining, self._loader.samples_per_call)):
                calls.append(call := _Call())
                self._calls.add(call)
                self._threads.submit(self._serve, chunk, call).add_done_callback(call.end)
                if len(calls) > _CALLS_PER_WORKER * self.workers:
                    yield from take_oldest()
            while calls:
                yield from take_oldest()
        finally:
            for call in calls:
                call.abandon()
                self._calls.discard(call)

    def _serve(self, chunk: list[DecodeRequest | LoadedSample], call: _Call) -> None:
        if not self._gives_clips:
            call.put(self._load_chunk(chunk))
            return
        for item in chunk:
            if isinstance(item, LoadedSample):
                call.put([item])
                continue
            with closing(self._load_alone(item)) as parts:
                for part in parts:
                    call.put(part)

    def _load_chunk(self, chunk: list[DecodeRequest | LoadedSample]) -> _Part:
        requests = [item for item in chunk if isinstance(item, DecodeRequest)]
        try:
            parts = list(self._call(requests))
        except DiedError:
            logger.warning("A decoding process died. A new one takes its samples one by one.")
            parts = [part for request in requests for part in self._load_alone(request)]
        results = (sample for part in parts for sample in part)
        return [next(results) if isinstance(item, DecodeRequest) else item for item in chunk]

    def _load_alone(self, request: DecodeRequest) -> Generator[_Part, None, None]:
        """Load one file. It is blamed for the death of a worker only if a second one dies too."""
        yielded = 0
        for _ in range(2):
            try:
                with closing(self._call([request])) as parts:
                    for part in islice(parts, yielded, None):
                        yielded += 1
                        yield part
                return
            except DiedError as death:
                key, cause = request.sample.key, -(death.exit_code or 0)
        if cause in _CRASHES:
            reason = f"it crashes the decoder: {signal.Signals(cause).name}"
            yield [LoadedSample.of(request.sample, rejection=reason)]
            return
        if cause > 0:
            raise SourceError(
                f"each process that decodes {key} is killed, perhaps for lack of memory. "
                f"{MEMORY_FIX}"
            )
        raise RunError(
            f"the decoding processes keep exiting with the code {-cause}. Finished shards are "
            "kept. Check the installation, or set `num_workers: 0`."
        )

    def _call(self, requests: list[DecodeRequest]) -> Generator[_Part, None, None]:
        if not (self.workers and requests):
            yield from load_in_parts(requests, self._loader)
            return
        thread = threading.get_ident()
        with self._starting:
            if self._is_closing:
                raise CancelledError
            if thread not in self._processes:
                self._processes[thread] = Process(_WORKER_MODULE, _WORKER_ENVIRONMENT)
            process = self._processes[thread]
        try:
            process.send((requests, self._loader))
            while isinstance(answer := process.receive(), list):
                yield answer
        except (DiedError, GeneratorExit):
            # A worker whose parts are no longer wanted is in the middle of a call, so it goes too.
            if self._is_closing:
                raise CancelledError from None
            self._processes.pop(thread).close()
            raise
        if answer:
            raise answer
