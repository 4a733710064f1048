"""The recipe: one YAML file that names the source, the preprocessing, the models and the store."""

from latent_assets.recipe.loading import load_recipe
from latent_assets.recipe.schema import (
    Compression,
    Crop,
    FeatureSettings,
    ImageSettings,
    Precision,
    Recipe,
    StoredType,
    VaeSettings,
)

__all__ = [
    "Compression",
    "Crop",
    "FeatureSettings",
    "ImageSettings",
    "Precision",
    "Recipe",
    "StoredType",
    "VaeSettings",
    "load_recipe",
]
