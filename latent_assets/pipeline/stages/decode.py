"""The decode stage reads, hashes and decodes samples in a pool of worker processes."""

import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

from latent_assets.cores import usable_cores
from latent_assets.errors import RunError, SourceError, UnreadableError, get_logger
from latent_assets.hashing import digest_bytes
from latent_assets.media import Arrays, CropBox, Loader
from latent_assets.pipeline.processes import Channel, DiedError, Process
from latent_assets.remote import concurrently
from latent_assets.sources import Sample, stamp_as_read

logger = get_logger(__name__)

_MAX_AUTOMATIC_WORKERS = 32
_CALLS_PER_WORKER = 2
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_MEMORY_FIX = "Run again with a lower `num_workers`, or remove the file."


class DecodeRequest(NamedTuple):
    sample: Sample
    known_hash: str | None = None
    """If the file has this hash, it is known to decode, and its arrays are not needed."""


class LoadedSample(NamedTuple):
    """A loaded sample has its hash, or else the reason for its rejection."""

    key: str
    share: float = 0.0
    """The sample makes up this share of its shard's bytes."""
    stamp: str = ""
    hash: str = ""
    arrays: Arrays | None = None
    """The arrays are None if the sample did not have to be decoded."""
    caption: str = ""
    """Only a batch of captions sets the caption."""
    would_differ: str | None = None
    crop_box: CropBox | None = None
    clip_seconds: float | None = None
    rejection: str | None = None
    seconds_reading: float = 0.0
    seconds_decoding: float = 0.0

    @staticmethod
    def of(sample: Sample, **findings: Any) -> "LoadedSample":
        return LoadedSample(sample.key, sample.share, stamp_as_read(sample), **findings)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in (self.arrays or {}).values()]


class DecodePool:
    """Each worker process starts when it is first needed, and has a thread here that talks to it.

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
        """Yield the results in the order of the requests. An item that is a result passes on."""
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
        """Load one sample after a worker has died. The sample is blamed only if two more die."""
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
                f"{_MEMORY_FIX}"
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
                self._processes[thread] = Process(__name__, {"OPENBLAS_NUM_THREADS": "1"})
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


def load_samples(requests: Sequence[DecodeRequest], loader: Loader) -> list[LoadedSample]:
    """Read, hash and decode the samples in this process."""
    started = time.perf_counter()
    if not (requests and requests[0].sample.is_remote):
        return [_load(request, loader) for request in requests]
    fetched = list(concurrently(_fetched, requests))
    waited = (time.perf_counter() - started) / len(requests)
    results = (_load(request, loader) for request in fetched)
    return [each._replace(seconds_reading=each.seconds_reading + waited) for each in results]


def _fetched(request: DecodeRequest) -> DecodeRequest:
    """Download a sample's files. An unreadable one is left for `_load`, which rejects it."""
    sample = request.sample
    with suppress(UnreadableError):
        partner = sample.read_partner and partial(bytes, sample.read_partner())
        sample = replace(sample, read=partial(bytes, sample.read()), read_partner=partner)
    return request._replace(sample=sample)


def _load(request: DecodeRequest, loader: Loader) -> LoadedSample:
    sample, started = request.sample, time.perf_counter()
    try:
        files = [sample.read()]
        content = digest_bytes(files[0])
        if sample.read_partner:
            files.append(sample.read_partner())
            content = digest_bytes((content + digest_bytes(files[1])).encode())
        read = time.perf_counter()
        if content == request.known_hash:
            return LoadedSample.of(sample, hash=content, seconds_reading=read - started)
        arrays, would_differ, crop_box, clip_seconds = loader.load(*files)
    except UnreadableError as reason:
        return LoadedSample.of(sample, rejection=str(reason))
    except MemoryError:
        raise SourceError(
            f"there is too little memory to decode {sample.key}. {_MEMORY_FIX}"
        ) from None
    return LoadedSample.of(
        sample,
        hash=content,
        arrays=arrays,
        would_differ=would_differ,
        crop_box=crop_box,
        clip_seconds=clip_seconds,
        seconds_reading=read - started,
        seconds_decoding=time.perf_counter() - read,
    )


def serve() -> None:
    """Run a worker process, which answers calls of `load_samples` until its parent has gone."""
    parent = Channel.to_parent()
    with suppress(DiedError):
        while True:
            arguments = parent.receive()
            answer: list[LoadedSample] | Exception
            try:
                answer = load_samples(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())  # Pickling drops the traceback.
                answer = error
            parent.send(answer)
