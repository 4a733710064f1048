import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torchvision import transforms

from latent_assets.errors import UnreadableError
from latent_assets.media import INPUT, ImageLoader, decode_image
from latent_assets.media.images.crops import fast_crop
from latent_assets.recipe import ImageSettings
from latent_assets_tests.datasets import PHOTOS, encoded, picture


def torchvisions(image, size):
    resized = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)(image)
    return np.asarray(transforms.CenterCrop(size)(resized), float)


def load(data, size=64):
    return ImageLoader(ImageSettings(size=size, crop="fast")).load(data).arrays[INPUT]


@pytest.fixture(scope="module")
def photo():
    with Image.open(PHOTOS[0]) as image:
        return image.resize((1601, 1201), Image.Resampling.BICUBIC)


def test_it_is_the_bicubic_crop_but_for_rounding():
    sizes = [*np.random.default_rng(0).integers(5, 300, (100, 2)), (48, 48), (48, 99), (9001, 50)]
    for seed, size in enumerate(sizes):
        image = picture(seed).resize(tuple(size))
        gaps = np.abs(fast_crop(image, 48) - torchvisions(image, 48))
        assert gaps.max() <= 2, size


@pytest.mark.parametrize(("needed", "height"), [(149, 151), (150, 301), (599, 601), (600, 1201)])
def test_a_jpeg_is_decoded_no_larger_than_needed_and_no_smaller(photo, needed, height):
    assert decode_image(encoded(photo), corrected=True, side_needed=needed).image.height == height


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "PNG", {"compress_level": 0}),
    ],
)
def test_a_large_photo_is_upright_and_close_to_bicubic(photo, orientation, mode, format, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(photo.convert(mode), format, exif=exif, **options)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert np.abs(load(data) - torchvisions(upright, 64)).mean() < 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_frame_is_exact_where_the_sides_do_not_divide(orientation):
    y, x = np.mgrid[:527, :545]
    waves = Image.fromarray(np.uint8(128 + 60 * np.sin(x / 30) + 60 * np.cos(y / 25)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(waves, exif=exif, quality=98)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert np.abs(load(data) - torchvisions(upright, 64))[1:-1, 1:-1].max() <= 3


@pytest.mark.parametrize("size", [(335, 135), (201, 135), (285, 191), (1, 1), (20000, 3)])
def test_a_small_image_is_enlarged_without_a_stray_pixel(size):
    assert (fast_crop(Image.new("RGB", size, (9, 99, 200)), 256) == (9, 99, 200)).all()


def test_a_photo_that_is_cut_short_is_still_rejected(photo):
    with pytest.raises(UnreadableError, match="cut short"):
        load(encoded(photo)[:-2000])


def test_it_has_a_fingerprint_of_its_own(project):
    project.run(image={"size": 32, "crop": "bicubic"})
    assert project.run(image={"size": 32, "crop": "fast"}, num_workers=1) == (10, 0)
