"""This module decodes a clip, and converts it to the model's sampling rate and channels."""

from contextlib import closing
from functools import cache
from importlib import metadata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import UnreadableError
from latent_assets.media.audio import containers, sound_files
from latent_assets.media.audio.blocks import Blocks

# The resampling filter grows with the rate, which a damaged header can put in the billions.
MAX_RATE = 768_000


class Target(NamedTuple):
    """A target describes the clips that the model takes. `hop` is its downsampling factor."""

    rate: int
    channels: int
    hop: int
    max_seconds: float


def load_clip(data: bytes, target: Target) -> NDArray[np.float32]:
    """Return the whole clip as (channels, time), without normalising, trimming or padding it."""
    # Channels are resampled independently, so unused ones can be dropped while decoding.
    rate, clip = _decode(data, max(target.channels, 2), target.max_seconds)
    if not np.isfinite(clip).all():
        raise UnreadableError("it has samples that are NaN or infinite")
    if rate != target.rate:
        from scipy.signal import resample_poly  # This import takes a second.

        clip = resample_poly(clip, target.rate, rate, axis=1).astype(np.float32, copy=False)
    if clip.shape[1] < target.hop:
        raise UnreadableError(f"shorter than one hop of {target.hop} samples: {clip.shape[1]}")
    return np.ascontiguousarray(_fit_channels(clip, target.channels))


@cache
def decoders_in_use() -> str:
    av = metadata.version("av") if containers.is_available() else "absent"
    return f"soundfile {metadata.version('soundfile')}; av {av}; up to {MAX_RATE} Hz"


def _decode(data: bytes, channels: int, max_seconds: float) -> tuple[int, NDArray[np.float32]]:
    if not data:
        raise UnreadableError("the file is empty")
    if container := containers.container_of(data):
        return _gather(containers.read_blocks(data, container), channels, max_seconds)
    try:
        return _gather(sound_files.read_blocks(data), channels, max_seconds)
    except sound_files.ReadInPartError as partial:
        return _gather(containers.read_blocks(data, partial.container), channels, max_seconds)


def _gather(blocks: Blocks, channels: int, max_seconds: float) -> tuple[int, NDArray[np.float32]]:
    """Concatenate the blocks, measuring the length as they arrive, as the header may be wrong."""
    kept, length, layouts = [], 0, set()
    with closing(blocks):
        for rate, block in blocks:
            layouts.add((rate, len(block)))
            length += block.shape[1]
            if len(layouts) > 1:
                raise UnreadableError("its rate or its channels change midway")
            if not 0 < rate <= MAX_RATE:
                raise UnreadableError(f"its rate is outside 1 to {MAX_RATE:,} Hz: {rate:,}")
            if length > max_seconds * rate:
                raise UnreadableError(f"longer than audio.max_seconds, which is {max_seconds:g}")
            kept.append(block[:channels].copy())
    if not length:
        raise UnreadableError("shorter than one hop: it has no samples")
    return rate, np.concatenate(kept, axis=1)


def _fit_channels(clip: NDArray[np.float32], channels: int) -> NDArray[np.float32]:
    if len(clip) == channels:
        return clip
    if channels == 1:
        return (clip[:1] + clip[1:2]) / np.float32(2)
    if channels == 2:
        return clip.repeat(2, axis=0)
    raise UnreadableError(f"too few channels for the model's {channels}: {len(clip)}")
