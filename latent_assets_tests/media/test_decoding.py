import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from latent_assets.errors import UnreadableError
from latent_assets.media import decode_image, decoding
from latent_assets_tests.datasets import encoded, jpeg, picture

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
    return np.asarray(decode_image(data, corrected=True), int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_turned_upright_once(format, orientation):
    decoding.decoders_in_use()  # registers HEIF's writer too
    upright = np.asarray(picture(0))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](upright))
    options = {} if format == "TIFF" else {"quality": 95}
    assert (
        np.abs(viewed(encoded(stored, format, exif=exif.tobytes(), **options)) - upright).mean() < 3
    )


def test_plain_is_pillows_bare_conversion():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(Image.new("RGBA", (4, 2), (200, 10, 20, 0)), "PNG", exif=exif)
    plain = decode_image(data, corrected=False)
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


def test_a_colour_profile_is_applied():
    # sRGB with its red and blue primaries exchanged.
    swapped = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    data = encoded(Image.new("RGB", (2, 2), (200, 100, 30)), "PNG", icc_profile=swapped)
    assert np.abs(viewed(data) - (30, 100, 200)).max() <= 1


def test_an_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    data = encoded(red, "GIF", save_all=True, append_images=[blue])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert (viewed(data) == (255, 0, 0)).all()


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
