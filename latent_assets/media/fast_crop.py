"""The bicubic crop, with SIMD arithmetic and from a JPEG that may be decoded at a reduced size."""

import numpy as np
from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from numpy.typing import NDArray
from PIL import Image

from latent_assets.media.corrections import NO_MARGINS, Margins
from latent_assets.media.crops import torchvision_crop, torchvision_frame


def fast_crop(image: Image.Image, size: int, margins: Margins = NO_MARGINS) -> NDArray[np.uint8]:
    """An RGB image to (size, size, 3)."""
    width = image.width - margins.left - margins.right
    height = image.height - margins.top - margins.bottom
    # Where it enlarges, the SIMD resizer can read beyond its buffer. Those images are small anyway.
    if min(width, height) <= size:
        return torchvision_crop(image, size, Image.Resampling.BICUBIC)
    (across, down), (left, top) = torchvision_frame((width, height), size)
    x, y = margins.left + left * width / across, margins.top + top * height / down
    box = CropBox(
        x,
        y,
        min(size * width / across, image.width - x),
        min(size * height / down, image.height - y),
    )
    options = ResizeOptions(ResizeAlg.convolution(FilterType.catmull_rom), crop_box=box)
    crop = Image.new("RGB", (size, size), None)
    Resizer().resize_pil(image, crop, options)
    return np.asarray(crop)
