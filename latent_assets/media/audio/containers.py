"""This module decodes a video's sound track through FFmpeg, which is an optional extra."""

import io
from importlib.util import find_spec
from typing import TYPE_CHECKING

from latent_assets.errors import UnreadableError
from latent_assets.media.audio.blocks import Blocks, to_unit_scale

if TYPE_CHECKING:
    from av.container import InputContainer

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_NAMES = {
    "mp4": "an MP4 file",
    "matroska": "a Matroska or WebM file",
    "mp3": "an MP3 that does not state its whole length",
    "ogg": "an Ogg file of several streams",
}
# Encoder delay and padding make a complete track differ a little from its stated duration.
_SECONDS_OF_SLACK = 0.25


def is_available() -> bool:
    return find_spec("av") is not None


def container_of(data: bytes) -> str | None:
    if data[4:8] in _MP4_BOXES and not data.startswith(b"RIFF"):
        return "mp4"
    return "matroska" if data.startswith(_MATROSKA_MAGIC) else None


def read_blocks(data: bytes, container: str) -> Blocks:
    if not is_available():
        raise UnreadableError(f"{_NAMES[container]}, which needs the extra latent-assets[mp4]")
    import av

    try:
        # Force the format, or FFmpeg would also follow playlists to other files and hosts.
        with av.open(io.BytesIO(data), "r", container, metadata_errors="ignore") as file:
            yield from _first_track(file, states_duration=container in ("mp4", "matroska"))
    except av.FFmpegError as error:
        raise UnreadableError(f"cut short or damaged: {error.strerror}") from None


def _first_track(file: "InputContainer", states_duration: bool) -> Blocks:
    if not file.streams.audio:
        raise UnreadableError("it has no sound track")
    track, seconds = file.streams.audio[0], 0.0
    for frame in file.decode(track):
        samples = frame.to_ndarray()
        if not frame.format.is_planar:
            samples = samples.reshape(-1, frame.layout.nb_channels).T
        seconds += frame.samples / frame.sample_rate
        yield frame.sample_rate, to_unit_scale(samples)
    if states_duration and seconds < _stated_seconds(file) - _SECONDS_OF_SLACK:
        raise UnreadableError(f"cut short: it ends after {seconds:.2f} s")


def _stated_seconds(file: "InputContainer") -> float:
    track = file.streams.audio[0]
    if track.duration and track.time_base:
        return float(track.duration * track.time_base)
    # Matroska keeps a track's end in a tag, as hours:minutes:seconds.
    try:
        hours, minutes, seconds = map(float, track.metadata["DURATION"].split(":"))
    except (KeyError, ValueError):
        return 0.0
    start = float((track.start_time or 0) * (track.time_base or 0))
    return 3600 * hours + 60 * minutes + seconds - start
