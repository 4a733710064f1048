import shutil

import numpy as np
import pytest

from latent_assets.errors import ModelError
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
