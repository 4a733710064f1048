import pytest

from latent_assets.errors import ModelError
from latent_assets.models import FEATURE_MODELS
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, run_model, vae

pytestmark = pytest.mark.published_weights


@pytest.mark.parametrize(
    ("name", "find", "plain_loop"),
    [
        ("stabilityai/sd-vae-ft-mse", vae, reference.moments),
        ("facebook/dinov2-base", FEATURE_MODELS["dinov2-vit-b"], reference.patch_tokens),
    ],
)
def test_published_weights_match_the_plain_loop(name, find, plain_loop):
    try:
        model = find(name, 256)
    except ModelError as error:
        if "Hugging Face Hub" not in str(error):
            raise
        pytest.skip(str(error))
    images = crops(256)
    assert reference.worst_error(run_model(model, images).values, plain_loop(name, images)) < 1e-4
