"""This module decodes a file to an RGB image, or raises the reason for rejecting the file."""

import io
import warnings
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple, Self

import PIL
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from latent_assets.errors import UnreadableError
from latent_assets.media.images import jpeg_xl
from latent_assets.media.images.corrections import (
    NO_MARGINS,
    Margins,
    as_viewed,
    needed_correction,
    with_exact_colour_key,
)
from latent_assets.media.images.repairs import repair
from latent_assets.sources.placeholders import describe_placeholder

MAX_PIXELS = 175_000_000
# Raise this version when a change accepts more files, so that runs try their rejects again.
_ACCEPTANCE_VERSION = 2

# Pillow knows more formats, but some start another program (EPS) or hold no picture (HDF5).
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")


class _PictureFields(NamedTuple):
    image: Image.Image
    would_differ: str | None = None
    """If the image was not corrected, this text says why a viewer shows something else."""
    margins: Margins = NO_MARGINS


class Picture(_PictureFields):
    """A picture is a decoded image. Callers unpack its three fields, so the rest are attributes."""

    stored: Image.Image | None = None
    """This is the image as Pillow loaded it, before it was converted or corrected."""
    reduction: int = 1
    """A JPEG was decoded at its size divided by this number."""

    def made_from(self, stored: Image.Image, reduction: int = 1) -> Self:
        self.stored, self.reduction = stored, reduction
        return self

    @property
    def full_size(self) -> tuple[int, int]:
        """Return the width and the height that `image` would have if it were not reduced."""
        width = self.image.width - self.margins.left - self.margins.right
        height = self.image.height - self.margins.top - self.margins.bottom
        return round(width * self.reduction), round(height * self.reduction)


class _RefusedError(UnreadableError):
    """Pillow has refused a file, which a repair may yet make readable."""


def decode_image(
    data: bytes | Image.Image, *, corrected: bool, side_needed: int | None = None
) -> Picture:
    """Decode the first frame to RGB, as a viewer shows it if `corrected`, or else as Pillow does.

    A JPEG is decoded at 1/2, 1/4 or 1/8 of its size, if both sides then still exceed `side_needed`.
    A PIL image is never modified. If it is not yet loaded, the result is the same as for its file.
    """
    if isinstance(data, Image.Image):
        file = _unloaded_file(data)
        if file is None:
            return _convert_in_memory(data, corrected)
        data = file
    if not data:
        raise UnreadableError("the file is empty")
    try:
        return _decode(data, {}, corrected, side_needed)
    except _RefusedError as refusal:
        reason = str(refusal)
    with warnings.catch_warnings(action="ignore"):
        repaired = repair(data) if corrected else None
    if repaired:
        with suppress(_RefusedError):
            return _decode(repaired.data, repaired.info, corrected, side_needed)
    raise UnreadableError(reason)


def decoded_size(data: bytes, side_needed: int | None) -> tuple[int, int] | None:
    """Return the size at which `decode_image` decodes a file, or None if its header is damaged."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_available_formats())
            if side_needed:
                _reduce(image, side_needed)
            return image.size
    except Exception:  # `decode_image` repairs the file, or gives the reason for rejecting it.
        return None


def _decode(data: bytes, info: dict[str, Any], corrected: bool, side_needed: int | None) -> Picture:
    formats = _available_formats()
    try:
        with warnings.catch_warnings(action="ignore"):
            if jpeg_xl.is_jpeg_xl(data):
                image = jpeg_xl.open_image(data, MAX_PIXELS)
            else:
                image = Image.open(io.BytesIO(data), formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.info.update(info)
            full_width = image.width
            margins = _reduce(image, side_needed) if side_needed else NO_MARGINS
            reduction = round(full_width / (image.width - margins.right))
            image.load()
            if corrected:
                keyed = with_exact_colour_key(image, data)
                viewed = Picture(as_viewed(keyed), None, margins.as_viewed(image))
                return viewed.made_from(keyed, reduction)
            plain = image if image.mode == "RGB" else image.convert("RGB")
            return Picture(plain, _would_differ(image, data), margins).made_from(image, reduction)
    except UnidentifiedImageError:
        raise _RefusedError(_describe_unknown(data)) from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except (UnreadableError, MemoryError):  # A lack of memory is not the file's fault.
        raise
    except Exception as error:  # Decoders raise many exception types on a damaged file.
        problem = "cut short" if "truncated" in str(error).lower() else "damaged"
        raise _RefusedError(f"the image is {problem}: {error}") from None


def _unloaded_file(image: Image.Image) -> bytes | None:
    """Return the bytes of the image's file, or None if the image may have been modified since."""
    if not (isinstance(image, ImageFile) and image.tile and image.fp and not image.fp.closed):
        return None
    # `seek` chooses another frame, and `draft` sets a decoder's config.
    if image.format not in (*_FORMATS, "MPO") or image.tell() or image.decoderconfig:
        return None
    position = image.fp.tell()
    image.fp.seek(0)
    data = image.fp.read()
    image.fp.seek(position)
    return data


def _convert_in_memory(image: Image.Image, corrected: bool) -> Picture:
    if not (image.width and image.height):
        raise UnreadableError("the image has no pixels")
    try:
        image.load()
        return Picture(as_viewed(image) if corrected else image.convert("RGB")).made_from(image)
    except (AssertionError, OSError, ValueError) as error:  # Pillow asserts that a file is open.
        raise UnreadableError(f"the image is closed or damaged ({error!r})") from None


def _reduce(image: Image.Image, side: int) -> Margins:
    # In other formats, a draft may be an embedded thumbnail with other pixels.
    if isinstance(image, JpegImageFile) and (drafted := image.draft(None, (side + 1, side + 1))):
        _, (_, _, width, height) = drafted
        return Margins(right=image.width - width, bottom=image.height - height)
    return NO_MARGINS


def _would_differ(image: Image.Image, data: bytes) -> str | None:
    try:
        return needed_correction(with_exact_colour_key(image, data))
    except (ValueError, OSError):
        return "damage for which it would be rejected"


def decoders_in_use() -> str:
    """Return a text that changes whenever a rejected file might now be read."""
    formats = " ".join(_available_formats())
    return f"{_versions()}; {formats}; up to {MAX_PIXELS} pixels; version {_ACCEPTANCE_VERSION}"


@cache
def _versions() -> str:
    versions = [f"Pillow {PIL.__version__}"]
    for name in ("pillow-heif", "pillow-jxl-plugin"):
        version = next((each.version for each in metadata.distributions(name=name)), "absent")
        versions.append(f"{name} {version}")
    return "; ".join(versions)


@cache
def _available_formats() -> tuple[str, ...]:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        pass
    else:
        register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _describe_unknown(data: bytes) -> str:
    is_heif = data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS
    if is_heif and "HEIF" not in _available_formats():
        return "a HEIC image, which needs the extra latent-assets[heif]"
    if placeholder := describe_placeholder(data, "an image"):
        return placeholder
    return "not an image in a supported format, or its header is damaged"
