"""A PNG's transparent colour, at depths where Pillow converts the pixels but not that colour."""

import io

import numpy as np
from PIL import Image

_DEPTH_BYTE = 24


def with_exact_colour_key(image: Image.Image, data: bytes) -> Image.Image:
    """`data` is the file that the loaded image came from."""
    if image.format != "PNG" or (key := image.info.get("transparency")) is None:
        return image
    depth = data[_DEPTH_BYTE]
    if image.mode == "L" and depth < 8:
        is_opaque = np.asarray(image) != key * (255 // (2**depth - 1))
    elif image.mode == "RGB" and depth == 16:
        is_opaque = (np.asarray(image, np.uint16) * 256 + np.asarray(_low_bytes(data)) != key).any(
            -1
        )
    else:
        return image
    keyed = image.copy()
    del keyed.info["transparency"]
    keyed.putalpha(Image.fromarray(is_opaque).convert("L"))
    return keyed


def _low_bytes(data: bytes) -> Image.Image:
    """Pillow keeps each sample's high byte. Told they are little-endian, it keeps the low one."""
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    return image
