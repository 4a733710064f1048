"""The decode stage loads samples in a pool of subprocesses, and restarts any worker that dies.

A worker answers a call with *parts*. Images come as one part, and each clip of a video is a part of
its own, so a long video streams through the pool in bounded memory.
"""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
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
    "OPENCV_FOR_THREADS_NUM": "1",
    # glibc then reuses the memory of one call for the next, which saves its page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}
_MAX_AUTOMATIC_WORKERS = 32
# A worker may hold hundreds of megabytes of clips.
_MAX_AUTOMATIC_WORKERS_FOR_CLIPS = 16
_CALLS_PER_WORKER = 2
_MAX_BYTES_AHEAD = 64 * 2**20
_MAX_PARTS_AHEAD = 256
_MAX_CHUNK_LENGTH = 64
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)

_Part = list[LoadedSample]
_Parts = Generator[_Part, None, None]
_Chunk = list[DecodeRequest | LoadedSample]


class _Call:
    """A call takes parts from a generator on one of the pool's threads, and yields their samples.

    The thread waits while too much is unread, and the worker then waits for the thread.
    """

    def __init__(self, threads: Executor, make_parts: Callable[[], _Parts]) -> None:
        self._unread: deque[_Part] = deque()
        self._changed = threading.Condition()
        self._is_abandoned = False
        self._future = threads.submit(self._fill, make_parts)
        self._future.add_done_callback(lambda _: self._notify())

    def __iter__(self) -> Iterator[LoadedSample]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unread or self._future.done())
                if not self._unread:
                    break
                part = self._unread.popleft()
                self._changed.notify_all()
            yield from part
        self._future.result()

    def abandon(self) -> None:
        """Keep the call from starting, or end it at its next part."""
        self._is_abandoned = True
        self._future.cancel()
        self._notify()

    def _fill(self, make_parts: Callable[[], _Parts]) -> None:
        with closing(make_parts()) as parts:
            for part in parts:
                with self._changed:
                    self._changed.wait_for(lambda: self._is_abandoned or self._has_room())
                    if self._is_abandoned:
                        raise CancelledError
                    self._unread.append(part)
                    self._changed.notify_all()

    def _has_room(self) -> bool:
        samples = (sample for part in self._unread for sample in part)
        unread = sum(array.nbytes for sample in samples for array in sample.arrays.values())
        return unread < _MAX_BYTES_AHEAD and len(self._unread) < _MAX_PARTS_AHEAD

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _chunks(items: Iterable[DecodeRequest | LoadedSample], requests_each: int) -> Iterator[_Chunk]:
    """Group the items by their requests, so that a few changed files keep all workers busy."""
    chunk: _Chunk = []
    requests = 0
    for item in items:
        chunk.append(item)
        requests += isinstance(item, DecodeRequest)
        if requests == requests_each or len(chunk) == _MAX_CHUNK_LENGTH:
            yield chunk
            chunk, requests = [], 0
    if chunk:
        yield chunk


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
        calls = deque[_Call]()
        load_chunk = self._stream_clips if self._gives_clips else self._load_at_once

        def take_oldest() -> Iterator[LoadedSample]:
            yield from calls[0]
            self._calls.discard(calls.popleft())

        try:
            for chunk in _chunks(requests, self._loader.samples_per_call):
                calls.append(_Call(self._threads, partial(load_chunk, chunk)))
                self._calls.add(calls[-1])
                if len(calls) > _CALLS_PER_WORKER * self.workers:
                    yield from take_oldest()
            while calls:
                yield from take_oldest()
        finally:
            # The calls that have not started go first, or a freed thread would take one up.
            for call in reversed(calls):
                call.abandon()
                self._calls.discard(call)

    def _stream_clips(self, chunk: _Chunk) -> _Parts:
        for item in chunk:
            if isinstance(item, LoadedSample):
                yield [item]
            else:
                yield from self._load_alone(item)

    def _load_at_once(self, chunk: _Chunk) -> _Parts:
        requests = [item for item in chunk if isinstance(item, DecodeRequest)]
        try:
            parts = list(self._call(requests))
        except DiedError:
            logger.warning("A decoding process died. A new one takes its samples one by one.")
            parts = [part for request in requests for part in self._load_alone(request)]
        results = (sample for part in parts for sample in part)
        yield [next(results) if isinstance(item, DecodeRequest) else item for item in chunk]

    def _load_alone(self, request: DecodeRequest) -> _Parts:
        """Load one file, which is blamed for the death of a worker only if a second one dies too.

        The second worker starts the file again, and the parts that were passed on are skipped.
        """
        yielded = 0
        for is_first_try in (True, False):
            try:
                with closing(self._call([request])) as parts:
                    for part in islice(parts, yielded, None):
                        yielded += 1
                        yield part
                return
            except DiedError as death:
                key, cause = request.sample.key, -(death.exit_code or 0)
                if is_first_try:
                    logger.warning("A decoding process died on %s. A new one tries it again.", key)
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

    def _call(self, requests: list[DecodeRequest]) -> _Parts:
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
