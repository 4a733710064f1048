"""What a decoding process does."""

import os
import signal
import threading
import time
from collections.abc import Sequence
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


def serve_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and exit if it dies without a word."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
