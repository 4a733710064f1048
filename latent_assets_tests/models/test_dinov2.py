import pytest

from latent_assets.errors import ModelError, RecipeError
from latent_assets.models import find_feature_model
from latent_assets.recipe import FeatureSettings
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, run_model


@pytest.mark.parametrize(("size", "tokens"), [(256, 256), (512, 1024)])
def test_trained_weights_give_repas_tokens(size, tokens):
    images = crops(size, count=1)
    values = run_model(
        find_feature_model(FeatureSettings(name="dinov2-vit-s"), size), images
    ).values
    assert values.shape == (1, tokens, 384)
    repa = reference.patch_tokens("facebook/dinov2-small", images)
    obvious = reference.patch_tokens("facebook/dinov2-small", images, repa_positions=False)
    assert reference.worst_error(values, repa) < 1e-4
    assert reference.worst_error(values, obvious) > 1e-3


def test_weights_of_another_size_are_refused():
    feature = FeatureSettings(name="mine", model="dinov2-vit-b", weights="facebook/dinov2-small")
    with pytest.raises(ModelError, match=r"facebook/dinov2-small do not fit .*another shape"):
        find_feature_model(feature, 256).load()


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("dinov2-vit-s", 200, "Use 192 or 208"), ("dinov2-vitb", 256, "Did you mean 'dinov2-vit-b'")],
)
def test_a_wrong_recipe(name, size, message):
    with pytest.raises(RecipeError, match=message):
        find_feature_model(FeatureSettings(name=name), size)
