import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torchvision import transforms

from latent_assets.errors import UnreadableError
from latent_assets.media import CROPS, INPUT, ImageLoader, decode_image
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
        return image.resize((1600, 1200), Image.Resampling.BICUBIC)


def test_it_is_the_bicubic_crop_but_for_rounding():
    sizes = [*np.random.default_rng(0).integers(5, 300, (100, 2)), (48, 48), (48, 99), (9001, 50)]
    for seed, size in enumerate(sizes):
        image = picture(seed).resize(tuple(size))
        gaps = np.abs(CROPS["fast"](image, 48) - torchvisions(image, 48))
        assert gaps.mean() < 0.5, size


@pytest.mark.parametrize(("needed", "height"), [(150, 150), (151, 300), (600, 600), (601, 1200)])
def test_a_jpeg_is_decoded_no_larger_than_needed_and_no_smaller(photo, needed, height):
    assert decode_image(encoded(photo), corrected=True, side_needed=needed).image.height == height


@pytest.mark.parametrize("orientation", [1, 2, 6])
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


def test_a_photo_that_is_cut_short_is_still_rejected(photo):
    with pytest.raises(UnreadableError, match="cut short"):
        load(encoded(photo)[:-2000])


def test_it_has_a_fingerprint_of_its_own(project):
    project.run(image={"size": 32, "crop": "bicubic"})
    assert project.run(image={"size": 32, "crop": "fast"}, num_workers=1) == (10, 0)
