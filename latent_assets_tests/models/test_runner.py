import shutil

import numpy as np
import pytest
import torch

from latent_assets.errors import ModelError
from latent_assets.models import forms
from latent_assets.models.device import Device
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, run_model, vae
from latent_assets_tests.seeded import edit_weights

IMAGES = crops(32)


@pytest.fixture
def scaled(tmp_path, vae_folder):
    """The VAE with one tensor multiplied."""

    def scale(name, factor):
        folder = shutil.copytree(vae_folder, tmp_path / "vae")
        return edit_weights(folder, lambda tensors: tensors[name].mul_(factor))

    return scale


@pytest.fixture
def device_with_halves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Device, "half_types", lambda _: [torch.float16, torch.bfloat16])


@pytest.mark.parametrize(("precision", "bound"), [("float16", 1e-2), ("bfloat16", 1e-1)])
def test_half_precision_is_used_when_asked_for(vae_folder, precision, bound):
    encoded = run_model(vae(vae_folder), IMAGES, precision)
    assert encoded.precision == precision
    assert (
        1e-4 < reference.worst_error(encoded.values, reference.moments(vae_folder, IMAGES)) < bound
    )


def test_auto_is_float32_without_a_gpu(vae_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_model(vae(vae_folder), IMAGES, "auto").precision == "float32"


@pytest.mark.usefixtures("device_with_halves")
def test_auto_takes_the_first_type_that_is_close_enough(vae_folder, scaled, monkeypatch):
    assert run_model(vae(vae_folder), IMAGES, "auto").precision == "float16"
    monkeypatch.setattr(forms, "AUTO_TOLERANCE", 1e-5)
    assert run_model(vae(vae_folder), IMAGES, "auto").precision == "float32"
    monkeypatch.setattr(forms, "AUTO_TOLERANCE", 1e-1)
    overflowing = scaled("encoder.conv_in.weight", 1e6)
    assert run_model(vae(overflowing), IMAGES, "auto").precision == "bfloat16"


def test_a_batch_that_overflows_is_redone_in_float32(scaled):
    folder = scaled("encoder.conv_in.weight", 1e6)
    encoded = run_model(vae(folder), IMAGES, "float16")
    assert encoded.precision == "float32"
    assert reference.worst_error(encoded.values, reference.moments(folder, IMAGES)) < 1e-4


@pytest.mark.parametrize(
    ("factor", "message"),
    [(np.nan, "NaN or infinity even in float32, for 0.jpg, 1.jpg"), (1e7, "`storage: float32`")],
)
def test_values_that_are_not_finite_are_never_stored(scaled, factor, message):
    with pytest.raises(ModelError, match=message):
        run_model(vae(scaled("quant_conv.weight", factor)), IMAGES, storage="float16")


def test_statistics_clamp_the_log_variance_but_the_values_keep_it(scaled):
    encoded = run_model(vae(scaled("quant_conv.weight", 500)), IMAGES)
    assert encoded.values[:, 4:].max() > 20
    np.testing.assert_allclose(
        (encoded.stats.mean, encoded.stats.std), reference.latent_statistics(encoded.values)
    )
