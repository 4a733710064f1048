"""Every modality is held to the same contract. A new one needs only a line in `CASES`."""

import pickle

import numpy as np
import pytest
import torch

from latent_assets.errors import UnreadableError
from latent_assets.media import modality_of
from latent_assets.media.images.crops import CROP_METHODS
from latent_assets.media.table import MODALITIES
from latent_assets.recipe import load_recipe
from latent_assets_tests.datasets import jpeg, npy
from latent_assets_tests.sounds import noise, sound_file

VAE = {"downsampling": 8, "latent_channels": 4, "sampling_rate": 8000, "audio_channels": 2}
CLIP = sound_file(noise(800), 8000)
# Each case has the recipe's settings, a file's name and bytes, and the length of its moments.
CASES = {
    **{
        crop: ({"image": {"size": 256, "crop": crop, "flip": True}}, "a.JPG", jpeg(0), 0)
        for crop in CROP_METHODS
    },
    "video": ({"video": {"size": 32, "flip": True}}, "a.MP4", jpeg(0), 0),
    "audio": ({"audio": {}}, "a.wav", CLIP, 100),
    "imported images": (
        {"image": {"size": 32}, "cache_format": "edm2"},
        "a.npy",
        npy(np.ones((8, 4, 4), "f4")),
        0,
    ),
    "imported audio": (
        {"audio": {}, "cache_format": "audio-npy"},
        "a.npy",
        npy(np.ones((8, 7), "f4")),
        7,
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    settings, *rest = CASES[request.param]
    return modality_of(load_recipe(None, {"source": "s", "store": "s.zarr"} | settings)), *rest


def test_every_modality_has_a_case():
    assert MODALITIES.keys() <= {key for settings, *_ in CASES.values() for key in settings}


def test_it_takes_its_own_files_and_no_others(case):
    modality, name, *_ = case
    assert modality.file_types.includes(name)
    assert not modality.file_types.includes("a.txt")


def test_a_worker_gets_the_same_loader(case):
    modality, _, data, _ = case
    loader = modality.loader(None, VAE)
    copy = pickle.loads(pickle.dumps(loader))
    assert loader.accepts_what_passed(copy.criteria)
    assert not loader.accepts_what_passed("other criteria")
    np.testing.assert_equal(copy.load(data).arrays, loader.load(data).arrays)


@pytest.mark.parametrize("data", [b"", b"This is no sample."])
def test_a_bad_file_is_rejected(case, data):
    with pytest.raises(UnreadableError):
        case[0].loader(None, VAE).load(data)


def test_it_knows_the_length_of_the_moments(case):
    modality, _, data, steps = case
    assert modality.latent_steps(modality.loader(None, VAE).load(data).arrays, VAE) == steps
    assert (modality.image_size is None) == bool(steps)


def test_the_views_differ_and_the_plain_one_comes_first(case):
    views, batch = case[0].views(VAE), torch.arange(6.0).reshape(1, 2, 3)
    assert views[0].column_name("moments") == "moments"
    assert torch.equal(views[0].of_batch(batch), batch)
    for view in views[1:]:
        assert view.column_name("moments") != "moments"
        assert view.settings != views[0].settings
        assert not torch.equal(view.of_batch(batch), batch)


def test_an_input_can_be_drawn(case):
    modality, _, data, _ = case
    arrays = modality.loader(None, VAE).load(data).arrays
    if modality.is_imported:
        assert list(arrays) == ["moments"]
        return
    sample = arrays[modality.views(VAE)[0].array]
    # A preview draws a clip frame by frame.
    picture = modality.display(VAE).of_input(sample[0] if sample.ndim == 4 else sample)
    assert picture.shape[2:] in [(), (3,)]
    assert 0 <= picture.min() < picture.max() <= 1


@pytest.mark.parametrize("case", ["adm", "audio"], indirect=True)
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><title>Sign in</title>", "HTML page"),
        (b'<?xml version="1.0"?>\n<!-- a\nnote -->\n<html lang="en">', "HTML page"),
        (b"<head><title>302 Found</title></head>", "HTML page"),
    ],
)
def test_a_placeholder_is_rejected_as_what_it_is(case, data, reason):
    with pytest.raises(UnreadableError, match=reason):
        case[0].loader(None, VAE).load(data)
