"""This module turns a decoded frame into RGB as a player shows it, and cuts it to its bucket.

A frame is converted at its full size and then cropped as an image is, so clips and images match.
"""

import struct
from fractions import Fraction
from typing import TYPE_CHECKING

import cykooz_resizer as simd
import numpy as np
from cykooz_resizer.alpha import set_image_mode
from PIL import Image
from PIL.Image import Transpose

from latent_assets.errors import UnreadableError
from latent_assets.media.contract import CropBox
from latent_assets.media.images.buckets import bucket_geometry, geometry_into
from latent_assets.media.images.corrections import as_viewed
from latent_assets.media.images.resizing import Pixels, Sides
from latent_assets.media.video.filters import filter_graph
from latent_assets.media.video.structure import Aperture
from latent_assets.recipe import VideoSettings

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

MAX_ASPECT = 32

# These numbers are those of ITU-T H.273, which FFmpeg uses too.
_UNSPECIFIED = 2
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_KNOWN_MATRICES = (0, 1, _UNSPECIFIED, 4, 5, 6, 7, 9)
_HD_LONG_SIDE, _SD_SHORT_SIDE = 1280, 576
# The keys are the signs of a display matrix's upper left four numbers.
_TURNS = {
    (1, 0, 0, 1): None,
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}
_SIDEWAYS = (Transpose.ROTATE_90, Transpose.ROTATE_270, Transpose.TRANSPOSE, Transpose.TRANSVERSE)
# Pillow must copy a frame in the mode RGB, but uses one with four bytes a pixel where it lies.
_PIXEL_FORMATS = {"RGB": "rgb24", "RGBX": "rgb0", "RGBA": "rgba"}
_LANCZOS = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.lanczos3))


class FrameCutter:
    """A cutter serves one video, whose first frame decides how it is turned, and its bucket.

    If the frames change their size later, they are cut to that same bucket.
    """

    def __init__(
        self,
        track: "VideoStream",
        first: "VideoFrame",
        aperture: Aperture | None,
        settings: VideoSettings,
    ) -> None:
        self._aperture, self._settings = aperture, settings
        # Dolby Vision's profile 5 states no transfer. The others have an HDR or a plain SDR one.
        if first.color_trc == _UNSPECIFIED and "DOVI_METADATA" in first.side_data:
            raise _hdr_error("Dolby Vision")
        self._turn = _turn_of(first)
        # If both state the pixels' shape, the container overrides the stream inside it.
        pixel_aspect = track.sample_aspect_ratio or track.codec_context.sample_aspect_ratio
        self._geometry = bucket_geometry(settings, self._shown_sides(first, pixel_aspect))
        self._sides = first.width, first.height
        self._converter: _RgbConverter | None = None

    def cut(self, frame: "VideoFrame", track: "VideoStream") -> tuple[Pixels, CropBox]:
        """Return the frame's crop as (height, width, 3), and where it lies."""
        if (frame.width, frame.height) != self._sides:
            shown = self._shown_sides(frame, track.codec_context.sample_aspect_ratio)
            self._geometry = geometry_into(self._settings, shown, self._geometry.bucket)
            self._sides = frame.width, frame.height
        left, top, right, bottom = visible = self._visible_box(frame)
        geometry, (width, height) = self._geometry, self._turned((right - left, bottom - top))
        across, down = geometry.resized
        # When the SIMD resizer enlarges, it can read beyond its buffer, so Pillow does that.
        uses_simd = not geometry.shrinks_by_area and across < width and down < height
        if not (self._converter and self._converter.takes(frame)):
            self._converter = _RgbConverter(frame, may_pad=uses_simd)
        image = self._converter.convert(frame)
        if visible != (0, 0, *image.size):
            image = image.crop(visible)
        if self._turn is not None:
            image = image.transpose(self._turn)
        if uses_simd:
            image = _shrunk(image, across, down)
        return geometry.cut(image), geometry.box

    def _visible_box(self, frame: "VideoFrame") -> tuple[int, int, int, int]:
        # A frame of other sides has changed its size, or the decoder has cropped it already.
        if self._aperture and self._aperture.sides == (frame.width, frame.height):
            return self._aperture.box
        return 0, 0, frame.width, frame.height

    def _shown_sides(self, frame: "VideoFrame", pixel_aspect: Fraction | None) -> Sides:
        left, top, right, bottom = self._visible_box(frame)
        width, height = round((right - left) * (pixel_aspect or 1)), bottom - top
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise UnreadableError(
                f"it is shown at {width}x{height}, which is over the limit of {MAX_ASPECT} to 1"
            )
        return self._turned((width, height))

    def _turned(self, sides: Sides) -> Sides:
        return (sides[1], sides[0]) if self._turn in _SIDEWAYS else sides


class _RgbConverter:
    """A converter turns frames of one size and colour format into 8-bit RGB, over white.

    If it `may_pad`, its images may have the mode RGBX, which is quicker to make.

    PyAV's `reformat` is not used, since it places the chroma of 10-bit video half a pixel away from
    where the program `ffmpeg` does, and from where both place that of 8-bit video.
    """

    def __init__(self, frame: "VideoFrame", may_pad: bool) -> None:
        if frame.color_trc in _HDR_TRANSFERS:
            raise _hdr_error(_HDR_TRANSFERS[frame.color_trc])
        if frame.colorspace not in _KNOWN_MATRICES:
            raise UnreadableError(f"it has the rare colour matrix number {frame.colorspace}")
        self._format = _format_of(frame)
        has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
        self._mode = "RGBA" if has_alpha else "RGB"
        # Other formats take a path through swscale on which RGBX and RGB get different values.
        if may_pad and frame.format.name in ("yuv420p", "yuvj420p") and frame.height % 2 == 0:
            self._mode = "RGBX"
        short, long = sorted((frame.width, frame.height))
        matrix = "auto"
        # FFmpeg reads all untagged video as BT.601, whereas players take HD to be BT.709.
        if frame.colorspace == _UNSPECIFIED and (long >= _HD_LONG_SIDE or short > _SD_SHORT_SIDE):
            matrix = "bt709"
        self._graph = filter_graph(
            frame,
            scale=f"flags=bicubic:in_color_matrix={matrix}",
            format=_PIXEL_FORMATS[self._mode],
        )

    def takes(self, frame: "VideoFrame") -> bool:
        return _format_of(frame) == self._format

    def convert(self, frame: "VideoFrame") -> Image.Image:
        self._graph.vpush(frame)
        plane, mode = self._graph.vpull().planes[0], self._mode
        sides = frame.width, frame.height
        image = Image.frombuffer(mode, sides, plane, "raw", mode, plane.line_size, 1)  # type: ignore[arg-type]
        return as_viewed(image) if mode == "RGBA" else image


def _format_of(frame: "VideoFrame") -> tuple[object, ...]:
    colours = frame.colorspace, frame.color_range, frame.color_trc
    return frame.width, frame.height, frame.format.name, colours


def _hdr_error(kind: str) -> UnreadableError:
    return UnreadableError(f"HDR video ({kind}), whose colours would be wrong; tone-map it to SDR")


def _turn_of(frame: "VideoFrame") -> Transpose | None:
    """Return the rotation or mirroring that the frame's display matrix asks for."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    largest = max(map(abs, (a, b, c, d)))
    if not largest:  # Players ignore an empty matrix.
        return None
    # Numbers below a hundredth of the largest come from rounding.
    signs = tuple(int(np.sign(each)) if abs(each) > largest / 100 else 0 for each in (a, b, c, d))
    if signs not in _TURNS:
        raise UnreadableError(f"it is shown turned by {frame.rotation} degrees, not a right angle")
    return _TURNS[signs]


def _shrunk(image: Image.Image, across: int, down: int) -> Image.Image:
    """Shrink a frame with SIMD arithmetic, which is five times as fast as Pillow's Lanczos.

    Each pass clips the filter's overshoot, so only Pillow's order of passes gives Pillow's values.
    """
    # The resizer refuses the mode RGBX, although Pillow holds RGB in just that layout.
    set_image_mode(image, "RGB")
    is_down_first = image.height - down > 2 * (image.width - across)
    halfway = (image.width, down) if is_down_first else (across, image.height)
    for sides in halfway, (across, down):
        image, source = Image.new("RGB", sides, None), image
        simd.Resizer().resize_pil(source, image, _LANCZOS)
    return image
