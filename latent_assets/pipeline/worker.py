"""What a decoding process does."""

import pickle
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from latent_assets.errors import UnreadableError
from latent_assets.hashing import digest_bytes
from latent_assets.media import Arrays, Loader
from latent_assets.sources import Sample


class Request(NamedTuple):
    sample: Sample
    known_hash: str | None
    """A content that is known to decode, and whose arrays are not needed."""


class Loaded(NamedTuple):
    key: str
    share: float
    hash: str = ""
    arrays: Arrays | None = None
    rejection: str | None = None


def load_samples(requests: Sequence[Request], loader: Loader) -> list[Loaded]:
    """Read, hash and decode each."""
    return [_load(request, loader) for request in requests]


def _load(request: Request, loader: Loader) -> Loaded:
    sample = request.sample
    try:
        files = [sample.read()]
        content = digest_bytes(files[0])
        if sample.read_partner:
            files.append(sample.read_partner())
            content = digest_bytes((content + digest_bytes(files[1])).encode())
        arrays = None if content == request.known_hash else loader.load(*files)
    except UnreadableError as reason:
        return Loaded(sample.key, sample.share, rejection=str(reason))
    return Loaded(sample.key, sample.share, content, arrays)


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
