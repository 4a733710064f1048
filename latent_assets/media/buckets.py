"""Aspect buckets: each image keeps about its shape, at about the area of a square crop."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from latent_assets.errors import UnreadableError
from latent_assets.media.crops import resize_and_cut


class CropBox(NamedTuple):
    """Where a crop lies. The offsets are in the resized image, as SDXL takes them."""

    original_height: int
    original_width: int
    height: int
    width: int
    top: int
    left: int
    right: int
    """The mirror image's `left`."""


class Buckets(NamedTuple):
    size: int
    step: int
    max_aspect: float
    enlarges: bool

    def crop(self, image: Image) -> tuple[NDArray[np.uint8], CropBox]:
        """An RGB image to (height, width, 3): resized to cover its bucket, and cut to it."""
        width, height = self.bucket_of(*image.size)
        factor = max(width / image.width, height / image.height)
        across, down = round(image.width * factor), round(image.height * factor)
        left, top = (across - width) // 2, (down - height) // 2
        box = left, top, left + width, top + height
        frame = CropBox(image.height, image.width, height, width, top, left, across - width - left)
        return resize_and_cut(image, (across, down), box, Resampling.LANCZOS), frame

    def bucket_of(self, width: int, height: int) -> tuple[int, int]:
        """Its width and height. An image that is not enlarged may get one of a smaller size."""
        aspect = math.log(width / height)
        for size in range(self.size, 0, -self.step):
            sides = _sides(size, self.step, self.max_aspect)
            nearest = min(sides, key=lambda side: abs(math.log(side[0] / side[1]) - aspect))
            if self.enlarges or (nearest[0] <= width and nearest[1] <= height):
                return nearest
        raise UnreadableError(f"smaller than any bucket: it is {width}x{height}")


@cache
def _sides(size: int, step: int, max_aspect: float) -> list[tuple[int, int]]:
    """For each shorter side, the longest other that keeps the area within `size` squared."""
    wide = [(size**2 // short // step * step, short) for short in range(size, 0, -step)]
    return [side for w, h in wide if w / h <= max_aspect for side in ((w, h), (h, w))]
