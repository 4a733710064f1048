"""This module cuts a decoded image to the size that the models take.

`CROP_METHODS` lists the methods by the names that `image.crop` takes. `adm`, `bilinear` and
`bicubic` match the published centre crops bit for bit. A new method is a function here, a line in
that table, and its name in the `Crop` in `recipe/sections/images.py`.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import cykooz_resizer as simd
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling

from latent_assets.errors import UnreadableError
from latent_assets.media.contract import CropBox
from latent_assets.media.images.corrections import NO_MARGINS, Margins
from latent_assets.media.images.decoding import Picture
from latent_assets.recipe import Crop, ImageSettings

Pixels = NDArray[np.uint8]
"""Pixels have the shape (height, width, 3)."""

# Above this aspect ratio, only the cropped region is resized. Resizing all of a 20000x3 banner to a
# shorter side of 256 would take 1.7 GB.
_MAX_ASPECT_RESIZED_WHOLE = 100
_FILTER_REACH = 3


def adm_crop(image: Image.Image, size: int) -> Pixels:
    """Cut the centre square of an RGB image as ADM and DiT do."""
    # Image.reduce is faster, but rounds odd sizes up and changes the pixels.
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Resampling.BOX)
    factor = size / min(image.size)
    width, height = round(image.width * factor), round(image.height * factor)
    corner = (width - size) // 2, (height - size) // 2
    return _resize_and_cut(image, (width, height), corner, (size, size), Resampling.BICUBIC)


def torchvision_crop(
    image: Image.Image, size: int, resample: Resampling = Resampling.BICUBIC
) -> Pixels:
    """Cut the centre square of an RGB image as torchvision's Resize and CenterCrop do."""
    resized, corner = _torchvision_geometry(image.size, size)
    return _resize_and_cut(image, resized, corner, (size, size), resample)


bilinear_crop = partial(torchvision_crop, resample=Resampling.BILINEAR)


def fast_crop(image: Image.Image, size: int, margins: Margins = NO_MARGINS) -> Pixels:
    """Cut the bicubic crop with SIMD arithmetic, perhaps from a JPEG of reduced size."""
    width = image.width - margins.left - margins.right
    height = image.height - margins.top - margins.bottom
    # When the SIMD resizer enlarges, it can read beyond its buffer. Such images are small anyway.
    if min(width, height) <= size:
        return torchvision_crop(image, size)
    (across, down), (left, top) = _torchvision_geometry((width, height), size)
    x, y = margins.left + left * width / across, margins.top + top * height / down
    sides = min(size * width / across, image.width - x), min(size * height / down, image.height - y)
    algorithm = simd.ResizeAlg.convolution(simd.FilterType.catmull_rom)
    options = simd.ResizeOptions(algorithm, crop_box=simd.CropBox(x, y, *sides))
    crop = Image.new("RGB", (size, size), None)
    simd.Resizer().resize_pil(image, crop, options)
    return np.asarray(crop)


class Buckets(NamedTuple):
    """In aspect buckets, each image keeps about its shape, at about the area of a square crop."""

    size: int
    step: int
    max_aspect: float
    enlarges: bool

    def crop(self, image: Image.Image) -> tuple[Pixels, CropBox]:
        """Resize an RGB image so that it covers its bucket, and cut it to the bucket."""
        width, height = self.bucket_of(*image.size)
        factor = max(width / image.width, height / image.height)
        across, down = round(image.width * factor), round(image.height * factor)
        left, top = (across - width) // 2, (down - height) // 2
        box = CropBox(image.height, image.width, height, width, top, left, across - width - left)
        pixels = _resize_and_cut(
            image, (across, down), (left, top), (width, height), Resampling.LANCZOS
        )
        return pixels, box

    def bucket_of(self, width: int, height: int) -> tuple[int, int]:
        """Return the bucket's (width, height). Without `enlarges`, it must fit inside the image."""
        aspect = math.log(width / height)
        for size in range(self.size, 0, -self.step):
            sides = _bucket_sides(size, self.step, self.max_aspect)
            nearest = min(sides, key=lambda side: abs(math.log(side[0] / side[1]) - aspect))
            if self.enlarges or (nearest[0] <= width and nearest[1] <= height):
                return nearest
        raise UnreadableError(f"smaller than any bucket: it is {width}x{height} (width x height)")


class CropMethod(NamedTuple):
    cut: Callable[[Picture, ImageSettings], tuple[Pixels, CropBox | None]]
    takes_reduced_jpegs: bool = False
    """For such a method, a large JPEG is decoded at a fraction of its size, which is faster."""


def _square(crop: Callable[[Image.Image, int], Pixels]) -> CropMethod:
    return CropMethod(lambda picture, settings: (crop(picture.image, settings.size), None))


def _cut_fast(picture: Picture, settings: ImageSettings) -> tuple[Pixels, None]:
    return fast_crop(picture.image, settings.size, picture.margins), None


def _cut_to_bucket(picture: Picture, settings: ImageSettings) -> tuple[Pixels, CropBox]:
    assert settings.step
    buckets = Buckets(settings.size, settings.step, settings.max_aspect, settings.enlarge)
    return buckets.crop(picture.image)


CROP_METHODS: dict[Crop, CropMethod] = {
    "adm": _square(adm_crop),
    "bilinear": _square(bilinear_crop),
    "bicubic": _square(torchvision_crop),
    "fast": CropMethod(_cut_fast, takes_reduced_jpegs=True),
    "bucket": CropMethod(_cut_to_bucket),
}


@cache
def _bucket_sides(size: int, step: int, max_aspect: float) -> list[tuple[int, int]]:
    """List the buckets, pairing each short side with the longest side within the area `size**2`."""
    wide = [(size**2 // short // step * step, short) for short in range(size, 0, -step)]
    return [side for w, h in wide if w / h <= max_aspect for side in ((w, h), (h, w))]


def _torchvision_geometry(
    sides: tuple[float, float], size: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the size of the whole image once it is resized, and the crop's corner in it."""
    width, height = (int(size * side / min(sides)) for side in sides)
    return (width, height), (round((width - size) / 2), round((height - size) / 2))


def _resize_and_cut(
    image: Image.Image,
    resized: tuple[int, int],
    corner: tuple[int, int],
    sides: tuple[int, int],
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
