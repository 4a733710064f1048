import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from latent_assets.errors import UnreadableError
from latent_assets.media import decode_image
from latent_assets.media.images import decoding
from latent_assets_tests.datasets import encoded, jpeg, picture
from latent_assets_tests.media.colour_spaces import ADOBE_RGB, DISPLAY_P3

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()

# How a camera stores an upright array under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def viewed(data):
    return np.asarray(decode_image(data, corrected=True).image, int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_turned_upright_once(format, orientation):
    decoding.decoders_in_use()  # registers HEIF's writer too
    upright = np.asarray(picture(0))
    exif = oriented(orientation)["exif"]
    stored = Image.fromarray(STORED[orientation](upright))
    options = {} if format == "TIFF" else {"quality": 95}
    assert (
        np.abs(viewed(encoded(stored, format, exif=exif.tobytes(), **options)) - upright).mean() < 3
    )


def test_plain_is_pillows_bare_conversion():
    data = encoded(Image.new("RGBA", (4, 2), (200, 10, 20, 0)), "PNG", **oriented(6))
    plain = decode_image(data, corrected=False).image
    np.testing.assert_array_equal(plain, np.full((2, 4, 3), (200, 10, 20)))


def palette_image():
    image = Image.new("P", (2, 2))
    image.putpalette([200, 10, 20])
    return image


def sixteen_bit(value, order="<"):
    return Image.fromarray(np.full((2, 2), value, f"{order}u2"))


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (200, 10, 20, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (0, 100, 255, 51)), "PNG", {}, (204, 224, 255)),
        (Image.new("LA", (2, 2), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (palette_image(), "PNG", {"transparency": 0}, (255, 255, 255)),
        (palette_image(), "GIF", {}, (200, 10, 20)),
        (sixteen_bit(100 * 257), "PNG", {}, (100, 100, 100)),
        (sixteen_bit(100 * 257), "PNG", {"transparency": 100 * 257}, (255, 255, 255)),
        (sixteen_bit(100 * 256 + 90, ">"), "TIFF", {}, (100, 100, 100)),
        (Image.new("F", (2, 2), 0.2), "TIFF", {}, (51, 51, 51)),
        (Image.new("1", (2, 2), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF", {}, (0, 255, 255)),
        (Image.new("L", (2, 2), 90), "JPEG", {"icc_profile": SRGB}, (90, 90, 90)),
        (Image.new("RGB", (2, 2), (9, 8, 7)), "PNG", {"icc_profile": b"junk"}, (9, 8, 7)),
        (Image.new("RGB", (2, 2), (9, 8, 7)), "PNG", {"icc_profile": SRGB}, (9, 8, 7)),
    ],
)
def test_the_colour_that_a_viewer_shows(image, format, options, colour):
    np.testing.assert_array_equal(
        viewed(encoded(image, format, **options)), np.full((2, 2, 3), colour)
    )


def keyed_png(depth, is_colour, row, key):
    """Two pixels, at a depth that Pillow cannot write."""

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBB3x", 2, 1, depth, 2 * is_colour)
    parts = {b"IHDR": header, b"tRNS": key, b"IDAT": zlib.compress(b"\0" + row), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts.items())


@pytest.mark.parametrize(
    ("depth", "is_colour", "row", "key", "opaque"),
    [
        (1, False, "40", "0000", (255, 255, 255)),
        (2, False, "60", "0001", (170, 170, 170)),
        (4, False, "53", "0005", (51, 51, 51)),
        (16, True, "123400000000 340000000000", "123400000000", (0x34, 0, 0)),
        (16, True, "123400000000 123500000000", "123400000000", (0x12, 0, 0)),
    ],
)
def test_a_colour_key_at_every_depth(depth, is_colour, row, key, opaque):
    data = keyed_png(depth, is_colour, bytes.fromhex(row), bytes.fromhex(key))
    np.testing.assert_array_equal(viewed(data), [[(255, 255, 255), opaque]])
    assert decode_image(data, corrected=False).would_differ == "transparency"


def test_a_colour_profile_is_applied():
    # sRGB with its red and blue primaries exchanged.
    swapped = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    data = encoded(Image.new("RGB", (2, 2), (200, 100, 30)), "PNG", icc_profile=swapped)
    assert np.abs(viewed(data) - (30, 100, 200)).max() <= 1


@pytest.mark.parametrize("space", [ADOBE_RGB, DISPLAY_P3], ids=["Adobe RGB", "Display P3"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_wide_gamut_becomes_srgb(space, format):
    colour = (180, 120, 60)
    data = encoded(
        Image.new("RGB", (8, 8), colour), format, icc_profile=space.profile(), quality=100
    )
    assert np.abs(space.to_srgb(colour) - colour).max() > 8
    assert np.abs(viewed(data) - space.to_srgb(colour)).max() <= 2


def test_a_pngs_gamma_is_ignored():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (250_000).to_bytes(4))
    data = encoded(Image.new("RGB", (2, 2), (90, 100, 110)), "PNG", pnginfo=chunks)
    assert Image.open(io.BytesIO(data)).info["gamma"] == 2.5
    assert (viewed(data) == (90, 100, 110)).all()


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("RGB", {"progressive": True})])
def test_other_kinds_of_jpeg(mode, options):
    data = encoded(picture(0).convert(mode), quality=95, **options)
    assert np.abs(viewed(data) - picture(0)).mean() < 3


@pytest.mark.parametrize("format", ["GIF", "WEBP", "MPO"])
def test_of_several_frames_the_first(format):
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    data = encoded(red, format, save_all=True, append_images=[blue], lossless=True)
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert np.abs(viewed(data) - (255, 0, 0)).max() <= (format == "MPO")


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("image", "format", "options", "reason"),
    [
        (picture(0), "JPEG", oriented(1), None),
        (picture(0), "JPEG", oriented(8), "EXIF orientation"),
        (picture(0), "TIFF", oriented(8), None),
        (picture(0).convert("RGBA"), "PNG", {}, None),
        (Image.new("RGBA", (2, 2), (255, 255, 255, 0)), "PNG", {}, None),
        (Image.new("LA", (2, 2), (0, 51)), "PNG", {}, "transparency"),
        (palette_image(), "PNG", {"transparency": 0}, "transparency"),
        (sixteen_bit(100 * 257), "PNG", {}, "grey of more than 8 bits"),
        (picture(0), "JPEG", {"icc_profile": SRGB}, None),
        (picture(0).convert("L"), "JPEG", {"icc_profile": ADOBE_RGB.profile()}, None),
        (picture(0), "JPEG", {"icc_profile": ADOBE_RGB.profile()}, "a colour profile"),
    ],
)
def test_plain_tells_when_and_why_corrected_would_differ(image, format, options, reason):
    data = encoded(image, format, **options)
    plain, would_differ, _ = decode_image(data, corrected=False)
    assert would_differ == reason
    assert np.array_equal(plain, viewed(data)) == (reason is None)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (jpeg(0)[:-500], "cut short"),
        (encoded(picture(0), "PNG")[:-500], "cut short"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (b"P5 13300 13300 255\n", "over the limit"),
        (b"P5 90000 90000 255\n", "over the limit"),
        (encoded(Image.new("F", (2, 2), 300), "TIFF"), "scale that is unknown"),
        (encoded(Image.new("I", (2, 2), 200), "TIFF"), "scale that is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reason_for_a_rejection(data, reason):
    with pytest.raises(UnreadableError, match=reason):
        viewed(data)


def test_heic_without_its_decoder_names_the_extra(monkeypatch):
    decoding.decoders_in_use()
    data = encoded(picture(0), "HEIF")
    monkeypatch.setattr(decoding, "_available_formats", lambda: ("JPEG", "AVIF"))
    with pytest.raises(UnreadableError, match=r"latent-assets\[heif\]"):
        viewed(data)
