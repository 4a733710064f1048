"""This module applies the corrections that an image viewer makes and `convert("RGB")` omits.

A viewer applies the EXIF orientation and the colour profile, and composites the image over white.
"""

import io
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from latent_assets.errors import UnreadableError

_PROFILE_PROBE_SIZE = (64, 64)
_PNG_DEPTH_BYTE = 24
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Margins(NamedTuple):
    """A JPEG decoded at reduced size has these extra margins, since its sides are rounded up."""

    left: float = 0.0
    top: float = 0.0
    right: float = 0.0
    bottom: float = 0.0

    def as_viewed(self, image: Image.Image) -> "Margins":
        """Return the margins after the image's EXIF orientation has been applied."""
        if self == NO_MARGINS or (turn := turn_to_upright(image)) is None:
            return self
        cross = np.array([[0, self.top, 0], [self.left, 0, self.right], [0, self.bottom, 0]], "f4")
        turned = np.asarray(Image.fromarray(cross).transpose(turn)).tolist()
        return Margins(turned[1][0], turned[0][1], turned[1][2], turned[2][1])


NO_MARGINS = Margins()


def as_viewed(image: Image.Image) -> Image.Image:
    """Return a loaded image as 8-bit sRGB, upright, and over white where it is transparent."""
    turn = turn_to_upright(image)
    profile = image.info.get("icc_profile")
    colour, alpha = _split_alpha(to_eight_bits(image))
    colour = _to_srgb(colour, profile)
    if alpha is not None:
        colour = Image.composite(colour, Image.new("RGB", colour.size, "white"), alpha)
    return colour if turn is None else colour.transpose(turn)


def needed_correction(image: Image.Image) -> str | None:
    """Return the first reason, if any, why `as_viewed` differs from a bare conversion."""
    if turn_to_upright(image) is not None:
        return "EXIF orientation"
    if is_deep_grey(image):
        return "grey of more than 8 bits"
    colour, alpha = _split_alpha(image)
    if alpha is not None and (np.asarray(colour.convert("L"))[np.asarray(alpha) < 255] < 255).any():
        return "transparency"
    if profile := image.info.get("icc_profile"):
        # Applying a profile to every pixel costs more than decoding them.
        some = colour.resize(_PROFILE_PROBE_SIZE, Image.Resampling.NEAREST)
        if _to_srgb(some, profile).tobytes() != some.convert("RGB").tobytes():
            return "a colour profile"
    return None


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """Return the turn that the EXIF orientation asks for, or None if the image is upright."""
    # ImageOps.exif_transpose is avoided: it rewrites the EXIF block, and often fails on damage.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show the picture even if its EXIF block is unreadable.
        return None


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale grey of 16 bits, or of floats from 0 to 1, to 8 bits. Other images stay as they are."""
    if not is_deep_grey(image):
        return image
    if image.mode == "I" and image.format == "TIFF":
        raise UnreadableError("signed or 32-bit grey values, on a scale that is unknown")
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableError(f"grey values outside 0 to {white}, on a scale that is unknown")
    grey = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if (colour_key := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(np.where(values == colour_key, 0, 255).astype(np.uint8)))
    return grey


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if not image.has_transparency_data:
        return image, None
    with_alpha = image.convert("RGBA")
    is_grey = Image.getmodebase(image.mode) == "L"
    return with_alpha.convert("L" if is_grey else "RGB"), with_alpha.getchannel("A")


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None for a no-op or invalid profile, as viewers skip it."""
    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    # Most profiles are sRGB by another name, and applying one costs more than decoding.
    return None if mode == "RGB" and _only_rounds(transform) else transform


def _only_rounds(transform: ImageCms.ImageCmsTransform) -> bool:
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(colours)), np.int16)
    return bool(np.abs(converted - colours).max() <= 1)


def with_exact_colour_key(image: Image.Image, data: bytes) -> Image.Image:
    """Give a PNG with a transparent colour an alpha channel. `data` is the image's file.

    At some bit depths, Pillow converts the pixels but not that colour, which then matches wrongly.
    """
    if image.format != "PNG" or (key := image.info.get("transparency")) is None:
        return image
    depth = data[_PNG_DEPTH_BYTE]
    if image.mode == "L" and depth < 8:
        is_opaque = np.asarray(image) != key * (255 // (2**depth - 1))
    elif image.mode == "RGB" and depth == 16:
        exact = np.asarray(image, np.uint16) * 256 + np.asarray(_low_bytes(data))
        is_opaque = (exact != key).any(-1)
    else:
        return image
    keyed = image.copy()
    del keyed.info["transparency"]
    keyed.putalpha(Image.fromarray(is_opaque).convert("L"))
    return keyed


def _low_bytes(data: bytes) -> Image.Image:
    """Read the low bytes of a 16-bit PNG, by telling Pillow that its values are little-endian."""
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    return image
