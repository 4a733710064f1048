"""What a decoding process does."""

import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.hashing import digest_bytes
from latent_assets.media import Arrays, CropBox, Loader
from latent_assets.pipeline.processes import Channel, DiedError
from latent_assets.remote import concurrently
from latent_assets.sources import Sample, stamp_as_read

MEMORY_FIX = "Run again with a lower `num_workers`, or remove the file."


class Request(NamedTuple):
    sample: Sample
    known_hash: str | None
    """A content that is known to decode, and whose arrays are not needed."""


class Loaded(NamedTuple):
    key: str
    share: float
    stamp: str
    hash: str = ""
    arrays: Arrays | None = None
    would_differ: str | None = None
    frame: CropBox | None = None
    clip_seconds: float | None = None
    rejection: str | None = None
    seconds_reading: float = 0.0
    seconds_decoding: float = 0.0

    @staticmethod
    def of(sample: Sample, **findings: Any) -> "Loaded":
        return Loaded(sample.key, sample.share, stamp_as_read(sample), **findings)


def load_samples(requests: Sequence[Request], loader: Loader) -> list[Loaded]:
    """Read, hash and decode each."""
    started = time.perf_counter()
    if not (requests and requests[0].sample.is_remote):
        return [_load(request, loader) for request in requests]
    fetched = list(concurrently(_fetched, requests))
    waited = (time.perf_counter() - started) / len(requests)
    results = (_load(request, loader) for request in fetched)
    return [each._replace(seconds_reading=each.seconds_reading + waited) for each in results]


def _fetched(request: Request) -> Request:
    """The same, with its files in memory. A file that is refused is so again when it is loaded."""
    sample = request.sample
    with suppress(UnreadableError):
        partner = sample.read_partner and partial(bytes, sample.read_partner())
        sample = replace(sample, read=partial(bytes, sample.read()), read_partner=partner)
    return request._replace(sample=sample)


def _load(request: Request, loader: Loader) -> Loaded:
    sample, started = request.sample, time.perf_counter()
    try:
        files = [sample.read()]
        content = digest_bytes(files[0])
        if sample.read_partner:
            files.append(sample.read_partner())
            content = digest_bytes((content + digest_bytes(files[1])).encode())
        read = time.perf_counter()
        if content == request.known_hash:
            return Loaded.of(sample, hash=content, seconds_reading=read - started)
        arrays, would_differ, frame, clip_seconds = loader.load(*files)
    except UnreadableError as reason:
        return Loaded.of(sample, rejection=str(reason))
    except MemoryError:
        raise SourceError(
            f"there is too little memory to decode {sample.key}. {MEMORY_FIX}"
        ) from None
    return Loaded.of(
        sample,
        hash=content,
        arrays=arrays,
        would_differ=would_differ,
        frame=frame,
        clip_seconds=clip_seconds,
        seconds_reading=read - started,
        seconds_decoding=time.perf_counter() - read,
    )


def serve() -> None:
    """Answer the parent's calls to `load_samples`, until it has gone."""
    parent = Channel.to_parent()
    with suppress(DiedError):
        while True:
            arguments = parent.receive()
            answer: list[Loaded] | Exception
            try:
                answer = load_samples(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())  # pickling drops the traceback itself
                answer = error
            parent.send(answer)
