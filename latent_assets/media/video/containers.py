"""This module recognises a video's container by its first bytes, and opens its picture track."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from latent_assets.errors import UnreadableError
from latent_assets.media.video.structure import Demuxer
from latent_assets.sources.placeholders import describe_placeholder

if TYPE_CHECKING:
    from av import VideoStream

MAX_FRAME_PIXELS = 8192 * 8192

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
# HEIC and AVIF images are made of the same boxes as MP4 files are.
_IMAGE_BRANDS = re.compile(rb"ftyp(?:avi[fs]|he[iv][cxms]|m[is]f1)")
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_OTHER_CONTAINERS = {
    rb"RIFF....AVI ": "an AVI file",
    rb"(?:....)?G.{187}(?:....)?G.{187}(?:....)?G": "an MPEG transport stream",
    rb"\x00\x00\x01\xba": "an MPEG program stream",
    rb"FLV\x01": "a Flash video",
    rb"\x30\x26\xb2\x75": "a WMV file",
    rb"OggS": "an Ogg file",
    rb"GIF8": "a GIF",
}
_PLAYLIST = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:#EXTM3U|ffconcat|(?:<\?xml[^>]*>\s*)?<MPD)")


def demuxer_for(start: bytes) -> Demuxer | None:
    """Return the demuxer for a file with these first bytes, or None if the file is no video."""
    if start[4:8] in _MP4_BOXES and not _IMAGE_BRANDS.match(start, 4):
        return "mp4"
    return "matroska" if start.startswith(_MATROSKA_MAGIC) else None


def why_no_video(start: bytes) -> str:
    """Return the reason to reject a file that has a video's name, but no demuxer."""
    if not start:
        return "the file is empty"
    if _PLAYLIST.match(start):
        return "a playlist, not a video; the files that it names are never opened"
    for pattern, container in _OTHER_CONTAINERS.items():
        if re.match(pattern, start, re.DOTALL):
            return f"{container}, whatever its name says; convert it to MP4, MOV, MKV or WebM"
    placeholder = describe_placeholder(start, "a video")
    return placeholder or "not an MP4, MOV, MKV or WebM file, or its header is damaged"


@contextmanager
def open_track(file: BinaryIO, demuxer: Demuxer, *, probes: bool) -> Iterator["VideoStream"]:
    """Open the picture track at its start, and turn FFmpeg's errors into `UnreadableError`.

    If it `probes`, FFmpeg first decodes a few frames, to learn what the container does not say.
    """
    import av
    from av.stream import Disposition

    limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
    options = limit if probes else {"codec_whitelist": "none"}
    file.seek(0)
    try:
        # Force the format, or FFmpeg would also follow playlists to other files and hosts.
        with av.open(file, "r", demuxer, options, metadata_errors="ignore") as container:
            stills = Disposition.attached_pic | Disposition.timed_thumbnails
            tracks = [each for each in container.streams.video if not each.disposition & stills]
            if not tracks:
                remark = ", only cover art" if container.streams.video else ""
                raise UnreadableError(f"it has no picture track{remark}")
            track = max(tracks, key=lambda each: Disposition.default in each.disposition)
            _check_track(track)
            track.codec_context.options = limit
            yield track
    except MemoryError:  # FFmpeg's own kind is an `FFmpegError` too, but is not the file's fault.
        raise
    except av.FFmpegError as error:
        raise UnreadableError(f"damaged: {error.strerror}") from None


def _check_track(track: "VideoStream") -> None:
    codec = track.codec_context
    if not codec:
        raise UnreadableError("its picture track has a codec that FFmpeg cannot decode")
    if codec.width * codec.height > MAX_FRAME_PIXELS:
        raise UnreadableError(
            f"its frames of {codec.width}x{codec.height} are over the limit of "
            f"{MAX_FRAME_PIXELS:,} pixels"
        )
