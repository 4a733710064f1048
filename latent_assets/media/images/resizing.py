"""This module resizes an image and cuts a crop out of it, once a crop has chosen the geometry."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling

from latent_assets.media.contract import CropBox

Pixels = NDArray[np.uint8]
"""Pixels have the shape (height, width, channels), or (height, width) for a grey image."""
Sides = tuple[int, int]
"""Sides are a width and a height, in that order."""

# Above this aspect ratio, only the cropped region is resized. Resizing all of a 20000x3 banner to a
# shorter side of 256 would take 1.7 GB.
_MAX_ASPECT_RESIZED_WHOLE = 100
_FILTER_REACH = 3


class Geometry(NamedTuple):
    """A geometry says how an image gets to its bucket: it is resized, and its centre is cut out.

    One geometry serves all images of one size, such as a video's frames.
    """

    original: Sides
    resized: Sides
    bucket: Sides
    shrinks_by_area: bool = False
    """If True, OpenCV's area filter shrinks the image. All other resizing is Pillow's Lanczos."""

    @property
    def box(self) -> CropBox:
        (across, down), (width, height) = self.resized, self.bucket
        left, top = (across - width) // 2, (down - height) // 2
        original_width, original_height = self.original
        right = across - width - left
        return CropBox(original_height, original_width, height, width, top, left, right)

    def cut(self, image: Image.Image) -> Pixels:
        """Return the crop of an image of the `original` size, in the mode RGB, RGBA or L."""
        box, (across, down) = self.box, self.resized
        if not (self.shrinks_by_area and across <= image.width and down <= image.height):
            corner = box.left, box.top
            return resize_and_cut(image, self.resized, corner, self.bucket, Resampling.LANCZOS)
        import cv2

        # Pillow's box filter weighs the pixels at a box's edges otherwise, and gives other values.
        whole = cv2.resize(np.asarray(image), self.resized, interpolation=cv2.INTER_AREA)
        crop = whole[box.top : box.top + box.height, box.left : box.left + box.width]
        return np.ascontiguousarray(crop, np.uint8)


def resize_and_cut(
    image: Image.Image,
    resized: Sides,
    corner: tuple[int, int],
    sides: Sides,
    resample: Resampling,
) -> Pixels:
    """Resize the image, and cut a crop of `sides` whose top left corner is `corner`."""
    (left, top), (width, height) = corner, sides
    if max(resized) <= _MAX_ASPECT_RESIZED_WHOLE * min(sides):
        whole = image.resize(resized, resample)
        return np.asarray(whole.crop((left, top, left + width, top + height)))
    x0, x1, x_start, x_stop = _window(image.width, resized[0], left, width)
    y0, y1, y_start, y_stop = _window(image.height, resized[1], top, height)
    within = x_start, y_start, x_stop, y_stop
    return np.asarray(image.crop((x0, y0, x1, y1)).resize(sides, resample, within))


def _window(length: int, resized: int, offset: int, size: int) -> tuple[int, int, float, float]:
    """Return the source range that the crop needs on one axis, and the crop's edges within it."""
    # Pillow takes a box in single precision, which is too coarse far from the origin.
    scale = length / resized
    start, stop = offset * scale, min((offset + size) * scale, length)
    margin = _FILTER_REACH * max(scale, 1)
    first, last = max(math.floor(start - margin), 0), min(math.ceil(stop + margin), length)
    return first, last, start - first, stop - first
