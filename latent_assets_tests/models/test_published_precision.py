"""The published SD and SDXL VAEs in half precision, against diffusers in float32.

The photos are the demo's, or those in the folder that PHOTOS names. The tests print each error.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from latent_assets_tests import reference
from latent_assets_tests.datasets import REPOSITORY
from latent_assets_tests.models.gpu_stand_ins import LikeAGpu, float16_by_rounding
from latent_assets_tests.models.running import encoder, run_model, vae
from latent_assets_tests.models.test_published_weights import found

pytestmark = pytest.mark.published_weights

SD, SDXL = "stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"
FLAT = [(0, 0, 0), (128, 128, 128), (255, 255, 255), (255, 0, 0), (0, 255, 0), (40, 90, 200)]


class WithExactNorms(LikeAGpu):
    """With the channels last, a CPU's group norm has an error that a GPU's does not have."""

    memory_format = torch.contiguous_format


def photos(size, count):
    """If the folder has too few, they come again, turned and with their colours exchanged."""
    folder = Path(os.environ.get("PHOTOS", REPOSITORY / "latent_assets/demo/photos"))
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    paths = paths[:: max(len(paths) // count, 1)]
    for number in range(count):
        turn, index = divmod(number, len(paths))
        crop = reference.adm_crop(paths[index].read_bytes(), size)
        yield np.roll(np.rot90(crop, turn), turn, axis=2)


def varied(size):
    """Return 36 pictures by their kinds."""
    plain = list(photos(size, 20))
    rows, columns = np.indices((size, size))
    patterns = (rows + columns) % 2 * 255, rows // 16 % 2 * 255, rows * 255 // size
    noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    return {
        "photos": plain,
        "very bright": [255 - (255 - photo) // 8 for photo in plain[:4]],
        "very dark": [photo // 8 for photo in plain[:2]],
        "flat": [np.full((size, size, 3), colour, np.uint8) for colour in FLAT],
        "patterns": [noise, *(np.dstack([grey] * 3).astype(np.uint8) for grey in patterns)],
    }


def error_of_means(name, kind, images, encoded):
    """The log-variances are large and nearly constant, and would hide an error."""
    values, expected = np.concatenate([e.values for e in encoded]), reference.moments(name, images)
    error = reference.worst_error(values[:, :4], expected[:, :4])
    form = encoded[-1].usage.forms[0].describe()
    print(f"{form}, {len(images)} {kind} at {len(images[0])} px: {error:.1e} at worst")
    assert reference.worst_error(values, expected) < 1e-2
    return error


@pytest.mark.parametrize(
    ("name", "precision", "size"), [(SD, "auto", 128), (SDXL, "auto", 256), (SDXL, "float16", 128)]
)
def test_varied_pictures_hold_in_float16(name, precision, size):
    encode, errors = encoder(found(vae, name, size), precision, device=WithExactNorms()), []
    for kind, images in varied(size).items():
        with float16_by_rounding():
            encoded = [encode(images[start : start + 2]) for start in range(0, len(images), 2)]
        assert {batch.precision for batch in encoded} == {"float16"}
        errors.append(error_of_means(name, kind, images, encoded))
    assert max(errors) < 1e-2


def test_sdxl_holds_in_float16_at_1024_px():
    first, second = photos(1024, 2)
    images = [first, 255 - (255 - second) // 8, np.full_like(first, 128)]
    encode = encoder(found(vae, SDXL, 1024), "auto", device=WithExactNorms())
    with float16_by_rounding():
        encoded = [encode([image]) for image in images]
    assert {batch.precision for batch in encoded} == {"float16"}
    assert error_of_means(SDXL, "mixed", images, encoded) < 1e-2


def test_sdxl_holds_in_the_cpus_own_float16():
    images = list(photos(64, 3))
    encoded = run_model(found(vae, SDXL, 64), images, "float16")
    assert (encoded.precision, encoded.usage.forms[0].is_rescaled) == ("float16", True)
    assert error_of_means(SDXL, "photos, not emulated,", images, [encoded]) < 1e-2
