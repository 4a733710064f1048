"""The table of feature encoders, by the names that recipes use."""

from collections.abc import Callable
from functools import partial

from latent_assets.errors import RecipeError, suggest
from latent_assets.models.contract import Model
from latent_assets.models.dinov2 import Dinov2
from latent_assets.recipe import FeatureSettings

# Each entry takes the user's weights, or None for the published ones, and the crop's side.
FEATURE_MODELS: dict[str, Callable[[str | None, int], Model]] = {
    "dinov2-vit-s": partial(Dinov2, "vit_small_patch14_dinov2", "facebook/dinov2-small"),
    "dinov2-vit-b": partial(Dinov2, "vit_base_patch14_dinov2", "facebook/dinov2-base"),
    "dinov2-vit-l": partial(Dinov2, "vit_large_patch14_dinov2", "facebook/dinov2-large"),
    "dinov2-vit-g": partial(Dinov2, "vit_giant_patch14_dinov2", "facebook/dinov2-giant"),
}


def find_feature_model(feature: FeatureSettings, image_size: int) -> Model:
    name = feature.model or feature.name
    if name not in FEATURE_MODELS:
        raise RecipeError(f"features names the encoder {name!r}. {suggest(name, FEATURE_MODELS)}")
    return FEATURE_MODELS[name](feature.weights, image_size)
