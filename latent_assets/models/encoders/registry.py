"""The table of feature encoders, by the names that recipes use."""

from collections.abc import Callable
from functools import partial

from latent_assets.errors import RecipeError, suggest
from latent_assets.models.contract import Model
from latent_assets.models.encoders.any_timm import TimmModel
from latent_assets.models.encoders.families import ENCODERS
from latent_assets.models.encoders.vit import RepaVit
from latent_assets.models.factories.model import FactoryEncoder
from latent_assets.recipe import FeatureSettings

_TIMM = "timm:"

# Each entry takes the user's weights, or None for the published ones, and the crop's side.
FEATURE_MODELS: dict[str, Callable[[str | None, int], Model]] = {
    name: partial(RepaVit, name, encoder) for name, encoder in ENCODERS.items()
}


def find_feature_model(feature: FeatureSettings, image_size: int) -> Model:
    if feature.factory:
        return FactoryEncoder(feature, image_size)
    name = feature.model or feature.name
    if name.startswith(_TIMM):
        return TimmModel(name.removeprefix(_TIMM), feature.weights, feature.input_size)
    if name not in FEATURE_MODELS:
        hint = suggest(name, [*FEATURE_MODELS, f"{_TIMM}NAME"])
        raise RecipeError(f"features names the encoder {name!r}. {hint}")
    if feature.input_size:
        raise RecipeError(f"input_size is for {_TIMM} models. That of {name} follows image.size.")
    return FEATURE_MODELS[name](feature.weights, image_size)
