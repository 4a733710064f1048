"""What a decoding process does."""

import pickle
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.hashing import digest_bytes
from latent_assets.media import Arrays, Loader
from latent_assets.sources import Sample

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
    rejection: str | None = None
    seconds_reading: float = 0.0
    seconds_decoding: float = 0.0

    @staticmethod
    def of(sample: Sample, **findings: Any) -> "Loaded":
        return Loaded(sample.key, sample.share, sample.stamp, **findings)


def load_samples(requests: Sequence[Request], loader: Loader) -> list[Loaded]:
    """Read, hash and decode each."""
    return [_load(request, loader) for request in requests]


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
        arrays, would_differ = loader.load(*files)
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
        seconds_reading=read - started,
        seconds_decoding=time.perf_counter() - read,
    )


def serve() -> None:
    """Answer calls to `load_samples` on the socket that is standard input, until it closes."""
    stream = socket.socket(fileno=sys.stdin.fileno()).makefile("rwb")
    with suppress(OSError, EOFError, pickle.UnpicklingError), stream:
        while True:
            arguments = pickle.load(stream)
            answer: list[Loaded] | Exception
            try:
                answer = load_samples(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())  # pickling drops the traceback itself
                answer = error
            pickle.dump(answer, stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()
