"""The recipe: one YAML file that names the source, the preprocessing, the models and the store."""

from latent_assets.recipe.fields import Compile
from latent_assets.recipe.loading import load_recipe
from latent_assets.recipe.presets import PRESETS, preset_settings
from latent_assets.recipe.schema import (
    Attention,
    CacheFormat,
    Compression,
    Crop,
    FeatureSettings,
    ImageSettings,
    MemberSettings,
    Precision,
    Recipe,
    ScheduleSettings,
    StoredType,
    VaeSettings,
)

__all__ = [
    "PRESETS",
    "Attention",
    "CacheFormat",
    "Compile",
    "Compression",
    "Crop",
    "FeatureSettings",
    "ImageSettings",
    "MemberSettings",
    "Precision",
    "Recipe",
    "ScheduleSettings",
    "StoredType",
    "VaeSettings",
    "load_recipe",
    "preset_settings",
]
