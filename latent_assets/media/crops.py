"""Square centre crops that match the published ones bit for bit."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from latent_assets.recipe import Crop

# Enlarged whole to a shorter side of 256, a 20000x3 banner would take 1.7 GB.
_MAX_ASPECT_RESIZED_WHOLE = 100
_FILTER_REACH = 3


def adm_crop(image: Image, size: int) -> NDArray[np.uint8]:
    """Centre crop as ADM and DiT do: an RGB image to (size, size, 3)."""
    # Image.reduce is faster, but rounds odd sizes up and changes the pixels.
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Resampling.BOX)
    factor = size / min(image.size)
    width, height = round(image.width * factor), round(image.height * factor)
    corner = (width - size) // 2, (height - size) // 2
    return resize_and_cut(image, (width, height), _square(corner, size), Resampling.BICUBIC)


def torchvision_crop(image: Image, size: int, resample: Resampling) -> NDArray[np.uint8]:
    """torchvision's Resize(size) then CenterCrop(size): an RGB image to (size, size, 3)."""
    resized, corner = torchvision_frame(image.size, size)
    return resize_and_cut(image, resized, _square(corner, size), resample)


CROPS: dict[Crop, Callable[[Image, int], NDArray[np.uint8]]] = {
    "adm": adm_crop,
    "bilinear": partial(torchvision_crop, resample=Resampling.BILINEAR),
    "bicubic": partial(torchvision_crop, resample=Resampling.BICUBIC),
}


def torchvision_frame(
    sides: tuple[float, float], size: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size of the whole image once it is resized, and the crop's corner there."""
    width, height = (int(size * side / min(sides)) for side in sides)
    return (width, height), (round((width - size) / 2), round((height - size) / 2))


def resize_and_cut(
    image: Image, resized: tuple[int, int], box: tuple[int, int, int, int], resample: Resampling
) -> NDArray[np.uint8]:
    """`box` lies in the resized image."""
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    if max(resized) <= _MAX_ASPECT_RESIZED_WHOLE * min(width, height):
        return np.asarray(image.resize(resized, resample).crop(box))
    x0, x1, x_start, x_stop = _window(image.width, resized[0], left, width)
    y0, y1, y_start, y_stop = _window(image.height, resized[1], top, height)
    within = x_start, y_start, x_stop, y_stop
    return np.asarray(image.crop((x0, y0, x1, y1)).resize((width, height), resample, within))


def _square(corner: tuple[int, int], size: int) -> tuple[int, int, int, int]:
    return *corner, corner[0] + size, corner[1] + size


def _window(length: int, resized: int, offset: int, size: int) -> tuple[int, int, float, float]:
    """Along one axis: the source pixels that reach the crop, and the crop's edges among them."""
    # Pillow takes a box in single precision, too coarse far from the origin; so cut first.
    scale = length / resized
    start, stop = offset * scale, min((offset + size) * scale, length)
    margin = _FILTER_REACH * max(scale, 1)
    first, last = max(math.floor(start - margin), 0), min(math.ceil(stop + margin), length)
    return first, last, start - first, stop - first
