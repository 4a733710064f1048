"""This module cuts a decoded image to the size that the models take.

`CROP_METHODS` lists the methods by the names that `image.crop` takes. `adm`, `bilinear` and
`bicubic` match the published centre crops bit for bit. A new square method is a function here, a
line in that table, and its name in the `Crop` in `recipe/sections/images.py`. The methods with
buckets take their geometry from `buckets.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cykooz_resizer as simd
import numpy as np
from PIL import Image
from PIL.Image import Resampling

from latent_assets.conventions import BUCKET_CROPS
from latent_assets.media.contract import CropBox
from latent_assets.media.images.buckets import bucket_geometry
from latent_assets.media.images.corrections import NO_MARGINS, Margins
from latent_assets.media.images.decoding import Picture
from latent_assets.media.images.resizing import Pixels, resize_and_cut
from latent_assets.recipe import ImageSettings


def adm_crop(image: Image.Image, size: int) -> Pixels:
    """Cut the centre square of an RGB image as ADM and DiT do."""
    # Image.reduce is faster, but rounds odd sizes up and changes the pixels.
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Resampling.BOX)
    factor = size / min(image.size)
    width, height = round(image.width * factor), round(image.height * factor)
    corner = (width - size) // 2, (height - size) // 2
    return resize_and_cut(image, (width, height), corner, (size, size), Resampling.BICUBIC)


def torchvision_crop(
    image: Image.Image, size: int, resample: Resampling = Resampling.BICUBIC
) -> Pixels:
    """Cut the centre square of an RGB image as torchvision's Resize and CenterCrop do."""
    resized, corner = _torchvision_geometry(image.size, size)
    return resize_and_cut(image, resized, corner, (size, size), resample)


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
    crop = Image.new(image.mode, (size, size), None)
    simd.Resizer().resize_pil(image, crop, options)
    return np.asarray(crop)


class CropMethod(NamedTuple):
    cut: Callable[[Picture, ImageSettings], tuple[Pixels, CropBox | None]]
    takes_reduced_jpegs: bool = False
    """For such a method, a large JPEG is decoded at a fraction of its size, which is faster."""


def _square(crop: Callable[[Image.Image, int], Pixels]) -> CropMethod:
    return CropMethod(lambda picture, settings: (crop(picture.image, settings.size), None))


def _cut_fast(picture: Picture, settings: ImageSettings) -> tuple[Pixels, None]:
    return fast_crop(picture.image, settings.size, picture.margins), None


def _cut_to_bucket(picture: Picture, settings: ImageSettings) -> tuple[Pixels, CropBox]:
    geometry = bucket_geometry(settings, picture.image.size)
    return geometry.cut(picture.image), geometry.box


CROP_METHODS: dict[str, CropMethod] = {
    "adm": _square(adm_crop),
    "bilinear": _square(bilinear_crop),
    "bicubic": _square(torchvision_crop),
    "fast": CropMethod(_cut_fast, takes_reduced_jpegs=True),
    **dict.fromkeys(BUCKET_CROPS, CropMethod(_cut_to_bucket)),
}


def _torchvision_geometry(
    sides: tuple[float, float], size: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the size of the whole image once it is resized, and the crop's corner in it."""
    width, height = (int(size * side / min(sides)) for side in sides)
    return (width, height), (round((width - size) / 2), round((height - size) / 2))
