"""This module walks the boxes of an MP4 file, or the elements of a Matroska file, without FFmpeg.

FFmpeg reads a file that is cut short as far as it goes, and skips the broken parts of a Matroska
file, both without an error. PyAV also does not tell which edges a container crops off its frames.
"""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO, Literal, NamedTuple

from latent_assets.errors import UnreadableError

Demuxer = Literal["mp4", "matroska"]
"""FFmpeg's demuxer `mp4` reads MOV too, and `matroska` reads WebM too."""

_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TRACKS, _TRACK, _VIDEO = b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_PIXEL_SIDES = b"\xb0", b"\xba"
_LEFT_TOP_RIGHT_BOTTOM = b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa"
_MAX_ID_BYTES, _MAX_SIZE_BYTES = 4, 8
# These boxes have this many bytes of their own before the boxes inside them.
_SAMPLE_DESCRIPTIONS_BYTES, _PICTURE_DESCRIPTION_BYTES = 8, 78


class Aperture(NamedTuple):
    """An aperture is the part of a track's frames that the container asks a player to show."""

    sides: tuple[int, int]
    """The container states that the whole frames have this width and height."""
    box: tuple[int, int, int, int]
    """The part lies between these left, top, right and bottom edges."""


class _Node(NamedTuple):
    """A node is a box or an element. Its content lies from `start` to `stop` in the file."""

    name: bytes
    start: int
    stop: int
    has_length: bool = True
    """A node that does not state its length runs to its parent's end, and has `stop = start`."""

    def read(self, file: BinaryIO, most: int) -> bytes:
        file.seek(self.start)
        return file.read(min(most, max(self.stop - self.start, 0)))

    def after(self, skipped: int) -> "_Node":
        return self._replace(start=self.start + skipped)


_NodeAt = Callable[[BinaryIO, int], _Node]


def check_structure(file: BinaryIO, demuxer: Demuxer) -> None:
    """Raise `UnreadableError` if the file is cut short, or if its structure is broken."""
    if demuxer == "mp4":
        _check_boxes(file, _whole(file).stop)
    else:
        _check_elements(file, _whole(file).stop)


def find_apertures(file: BinaryIO, demuxer: Demuxer) -> dict[int, Aperture]:
    """Return the apertures by the track's ID in MP4, and by the picture track's place in Matroska.

    An aperture that is malformed, or reaches beyond the frame, is ignored, as it is by players.
    """
    stated = _clean_apertures(file) if demuxer == "mp4" else _pixel_crops(file)
    return {track: aperture for track, aperture in stated if _lies_within(aperture)}


def _lies_within(aperture: Aperture) -> bool:
    (width, height), (left, top, right, bottom) = aperture
    return 0 <= left < right <= width and 0 <= top < bottom <= height


def _whole(file: BinaryIO) -> _Node:
    return _Node(b"", 0, file.seek(0, io.SEEK_END))


def _children(file: BinaryIO, node_at: _NodeAt, parent: _Node) -> Iterator[_Node]:
    position = parent.start
    while position < parent.stop:
        child = node_at(file, position)
        position = min(child.stop, parent.stop) if child.has_length else parent.stop
        yield child._replace(stop=position)


def _find(file: BinaryIO, node_at: _NodeAt, parent: _Node, *path: bytes) -> Iterator[_Node]:
    """Yield the nodes that this path of names leads to."""
    for child in _children(file, node_at, parent):
        if child.name == path[0]:
            yield from _find(file, node_at, child, *path[1:]) if path[1:] else [child]


def _box_at(file: BinaryIO, position: int) -> _Node:
    file.seek(position)
    header = file.read(16)
    length, name, start = int.from_bytes(header[:4]), header[4:8], position + 8
    if length == 1:
        length, start = int.from_bytes(header[8:]), position + 16
    if length < 8:
        return _Node(name, start, start, has_length=False)
    return _Node(name, start, position + length)


def _check_boxes(file: BinaryIO, size: int) -> None:
    position, has_index = 0, False
    while position < size:
        box = _box_at(file, position)
        has_index |= box.name == b"moov"
        end = _end_of_fragments(file, box) if box.name == b"sidx" else box.stop
        # Some phones append data of their own, which is no box.
        if end > size and box.name in (b"moov", b"moof", b"mdat", b"sidx"):
            raise _cut_short(size, end)
        position = box.stop if box.has_length else size
    if not has_index:
        raise UnreadableError("cut short or never finished: it lacks its index (the moov box)")


def _end_of_fragments(file: BinaryIO, segment_index: _Node) -> int:
    """Return where the listed fragments end. A broken download often ends between two of them."""
    content = segment_index.read(file, most=2**20)
    header = struct.Struct(">20xQ2xH" if content[:1] == b"\1" else ">16xI2xH")
    try:
        gap, count = header.unpack_from(content)
        lengths = struct.unpack_from(">" + "I8x" * count, content, header.size)
    except struct.error:
        return segment_index.stop
    return int(segment_index.stop + gap + sum(length % 2**31 for length in lengths))


def _clean_apertures(file: BinaryIO) -> Iterator[tuple[int, Aperture]]:
    index = next(_find(file, _box_at, _whole(file), b"moov"))
    for track in _find(file, _box_at, index, b"trak"):
        with suppress(StopIteration, struct.error, ZeroDivisionError):
            listed = next(_find(file, _box_at, track, b"mdia", b"minf", b"stbl", b"stsd"))
            picture = next(_children(file, _box_at, listed.after(_SAMPLE_DESCRIPTIONS_BYTES)))
            clap = next(_find(file, _box_at, picture.after(_PICTURE_DESCRIPTION_BYTES), b"clap"))
            header = next(_find(file, _box_at, track, b"tkhd")).read(file, 24)
            (number,) = struct.unpack_from(">20xI" if header[:1] == b"\1" else ">12xI", header)
            sides = struct.unpack(">24x2H", picture.read(file, 28))
            # Four fractions give the part's sides, and how far its centre is from the frame's.
            fractions = struct.unpack(">8i", clap.read(file, 32))
            width, height, across, down = (fractions[n] / fractions[n + 1] for n in (0, 2, 4, 6))
            left, top = (sides[0] - width) / 2 + across, (sides[1] - height) / 2 + down
            box = int(left), int(top), int(left + width), int(top + height)
            yield number, Aperture(sides, box)


def _element_at(file: BinaryIO, position: int) -> _Node:
    file.seek(position)
    header = file.read(_MAX_ID_BYTES + _MAX_SIZE_BYTES).ljust(10, b"\xff")
    # The first byte of an ID, or of a size, has one leading zero for each further byte.
    id_bytes = 9 - header[0].bit_length()
    size_bytes = 9 - header[id_bytes].bit_length()
    if id_bytes > _MAX_ID_BYTES or size_bytes > _MAX_SIZE_BYTES:
        raise _broken(position)
    unknown = 2 ** (7 * size_bytes) - 1
    length = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown
    name, start = header[:id_bytes], position + id_bytes + size_bytes
    if length == unknown:
        return _Node(name, start, start, has_length=False)
    return _Node(name, start, start + length)


def _check_elements(file: BinaryIO, size: int) -> None:
    """Step through the segment and its clusters, whose lengths a live recording does not state."""
    position, end = 0, size
    while position < end:
        name, start, stop, has_length = _element_at(file, position)
        if stop > size:
            raise _cut_short(size, stop) if end == size and name == _SEGMENT else _broken(position)
        if name == _SEGMENT and has_length:
            end = stop
        position = start if name in (_SEGMENT, _CLUSTER) else stop


def _pixel_crops(file: BinaryIO) -> Iterator[tuple[int, Aperture]]:
    tracks = next(_find(file, _element_at, _whole(file), _SEGMENT, _TRACKS), None)
    pictures = _find(file, _element_at, tracks, _TRACK, _VIDEO) if tracks else ()
    for place, picture in enumerate(pictures):
        children = _children(file, _element_at, picture)
        stated = {child.name: int.from_bytes(child.read(file, 8)) for child in children}
        width, height = (stated.get(name, 0) for name in _PIXEL_SIDES)
        left, top, right, bottom = (stated.get(name, 0) for name in _LEFT_TOP_RIGHT_BOTTOM)
        yield place, Aperture((width, height), (left, top, width - right, height - bottom))


def _cut_short(size: int, stated: int) -> UnreadableError:
    return UnreadableError(f"cut short: it has {size:,} bytes, but should have {stated:,} or more")


def _broken(position: int) -> UnreadableError:
    return UnreadableError(f"cut short or damaged: its structure breaks at byte {position:,}")
