"""This module recognises a video's container, checks that it is whole, and opens its picture track.

FFmpeg reads a file that is cut short as far as it goes, and skips the broken parts of a Matroska
file, both without an error. So this module walks the container's structure itself.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, Literal

from latent_assets.errors import UnreadableError
from latent_assets.sources.placeholders import describe_placeholder

if TYPE_CHECKING:
    from av import VideoStream

Demuxer = Literal["mp4", "matroska"]
"""FFmpeg's demuxer `mp4` reads MOV too, and `matroska` reads WebM too."""

MAX_FRAME_PIXELS = 8192 * 8192

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
# HEIC and AVIF images are made of the same boxes as MP4 files are.
_IMAGE_BRANDS = re.compile(rb"ftyp(?:avi[fs]|he[iv][cxms]|m[is]f1)")
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_MAX_ID_BYTES, _MAX_SIZE_BYTES = 4, 8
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


def check_structure(file: BinaryIO, demuxer: Demuxer) -> None:
    """Raise `UnreadableError` if the file is cut short, or if its structure is broken."""
    size = file.seek(0, io.SEEK_END)
    if demuxer == "mp4":
        _check_boxes(file, size)
    else:
        _check_elements(file, size)


def _check_boxes(file: BinaryIO, size: int) -> None:
    position, has_index = 0, False
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length, kind = int.from_bytes(header[:4]), header[4:8]
        if length == 1:
            length = int.from_bytes(header[8:])
        has_index |= kind == b"moov"
        if length < 8:  # The length 0 says that the box runs to the end of the file.
            break
        position += length
        # Some phones append data of their own, which is no box.
        if position > size and kind in (b"moov", b"moof", b"mdat"):
            raise _cut_short(size, position)
    if not has_index:
        raise UnreadableError("cut short or never finished: it lacks its index (the moov box)")


def _check_elements(file: BinaryIO, size: int) -> None:
    """Step through the segment and its clusters, whose lengths a live recording does not state."""
    position, end = 0, size
    while position < end:
        file.seek(position)
        header = file.read(_MAX_ID_BYTES + _MAX_SIZE_BYTES).ljust(10, b"\xff")
        # The first byte of an ID, or of a size, has one leading zero for each further byte.
        id_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > _MAX_ID_BYTES or size_bytes > _MAX_SIZE_BYTES:
            raise _broken(position)
        unknown = 2 ** (7 * size_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown
        name, content = header[:id_bytes], position + id_bytes + size_bytes
        stop = content if length == unknown else content + length
        if stop > size:
            raise _cut_short(size, stop) if end == size and name == _SEGMENT else _broken(position)
        if name == _SEGMENT and length != unknown:
            end = stop
        position = content if name in (_SEGMENT, _CLUSTER) else stop


def _cut_short(size: int, stated: int) -> UnreadableError:
    return UnreadableError(f"cut short: it has {size:,} bytes, but should have {stated:,} or more")


def _broken(position: int) -> UnreadableError:
    return UnreadableError(f"cut short or damaged: its structure breaks at byte {position:,}")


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
