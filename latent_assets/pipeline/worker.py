"""What a decoding process does."""

import pickle
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import UnreadableError
from latent_assets.hashing import digest_bytes
from latent_assets.media import CROPS, decode_image
from latent_assets.recipe import ImageSettings
from latent_assets.sources import Sample


class Request(NamedTuple):
    sample: Sample
    known_hash: str | None
    """A content that is known to decode, and whose pixels are not needed."""


class Loaded(NamedTuple):
    key: str
    share: float
    hash: str = ""
    pixels: NDArray[np.uint8] | None = None
    rejection: str | None = None


def load_samples(requests: Sequence[Request], settings: ImageSettings) -> list[Loaded]:
    """Read, hash, decode and crop each."""
    return [_load(request, settings) for request in requests]


def _load(request: Request, settings: ImageSettings) -> Loaded:
    sample = request.sample
    try:
        data = sample.read()
        content = digest_bytes(data)
        if content == request.known_hash:
            return Loaded(sample.key, sample.share, content)
        image = decode_image(data, corrected=settings.decode == "corrected")
    except UnreadableError as reason:
        return Loaded(sample.key, sample.share, rejection=str(reason))
    return Loaded(sample.key, sample.share, content, CROPS[settings.crop](image, settings.size))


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
