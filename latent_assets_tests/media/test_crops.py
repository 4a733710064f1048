import hashlib

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from latent_assets.media.images import crops, resizing

CROPS = {"adm": crops.adm_crop, "bilinear": crops.bilinear_crop, "bicubic": crops.torchvision_crop}

# Digests of the crops that ADM's code and torchvision make of `pattern`.
PUBLISHED = {
    (500, 375): ("6ff804c5d11f626d", "5617ef584979c94b", "6ff804c5d11f626d"),
    (333, 500): ("537de5ce1c69d36b", "05644f5eef73c232", "537de5ce1c69d36b"),
    (500, 332): ("de13592e4eebaf9b", "041c1ed4585fa765", "254c90f76b58fe21"),
    (1025, 769): ("839fdac5a5ec4621", "9150ef2ea81972d1", "701f7bac8b96035e"),
    (513, 512): ("1586496551aaf823", "f034648ea36a8b25", "5f9d9abd599af023"),
    (259, 256): ("b0572ea9f09d7435", "8aff9aeda1c02c92", "8aff9aeda1c02c92"),
    (100, 77): ("b437a86e889e0da0", "245e83683714fdfd", "b437a86e889e0da0"),
    (2250, 1500): ("9af54dd119afb441", "3a5cf1ddf4638b4f", "ec788b352fd1f5ab"),
}


def pattern(width, height):
    y, x, c = np.ogrid[:height, :width, :3]
    return Image.fromarray(((7 * x + 13 * y + x * y % 31 + 85 * c) % 256).astype(np.uint8))


@pytest.mark.parametrize(("size", "digests"), PUBLISHED.items())
def test_published_digests(size, digests):
    made = [CROPS[name](pattern(*size), 256) for name in ("adm", "bilinear", "bicubic")]
    assert tuple(hashlib.sha256(crop.tobytes()).hexdigest()[:16] for crop in made) == digests


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_equal_to_torchvision_on_random_sizes(name):
    resize = transforms.Resize(48, transforms.InterpolationMode(name))
    for width, height in np.random.default_rng(0).integers(5, 300, (100, 2)):
        image = pattern(width, height)
        expected = transforms.CenterCrop(48)(resize(image))
        np.testing.assert_array_equal(CROPS[name](image, 48), expected)


@pytest.mark.parametrize("name", CROPS)
@pytest.mark.parametrize("size", [(20000, 3), (3, 2001), (9001, 50)])
def test_a_thin_image_is_cropped_without_being_enlarged_whole(name, size, monkeypatch):
    image, resize, areas = pattern(*size), Image.Image.resize, []

    def spy(image, size, *arguments):
        areas.append(size[0] * size[1])
        return resize(image, size, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "resize", spy)
        frugal = CROPS[name](image, 32)
    monkeypatch.setattr(resizing, "_MAX_ASPECT_RESIZED_WHOLE", 10**9)
    assert areas == [32 * 32]
    assert np.abs(frugal.astype(int) - CROPS[name](image, 32)).max() <= 1


@pytest.mark.parametrize("name", CROPS)
def test_one_pixel(name):
    crop = CROPS[name](Image.new("RGB", (1, 1), (9, 8, 7)), 16)
    np.testing.assert_array_equal(crop, np.full((16, 16, 3), (9, 8, 7)))
