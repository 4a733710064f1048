"""A recipe names the source, the preprocessing, the models and the store. Every run starts here."""

from latent_assets.conventions import Compression
from latent_assets.recipe.fields import Compile
from latent_assets.recipe.loading import as_recipe, load_recipe
from latent_assets.recipe.presets import PRESETS, preset_settings
from latent_assets.recipe.schema import Recipe
from latent_assets.recipe.sections.images import BUCKET_KEYS, Crop, ImageSettings
from latent_assets.recipe.sections.models import (
    Attention,
    FeatureOutput,
    FeatureSettings,
    Precision,
    StoredType,
    VaeSettings,
)
from latent_assets.recipe.sections.partners import ControlSettings, MaskSettings, PartnerSettings
from latent_assets.recipe.sections.schedule import ScheduleSettings
from latent_assets.recipe.sections.sources import (
    CacheFormat,
    CaptionSettings,
    ColumnSettings,
    DatasetSettings,
    LabelSettings,
    MemberSettings,
)
from latent_assets.recipe.sections.text import TextSettings
from latent_assets.recipe.sections.video import VideoSettings
from latent_assets.recipe.views import naming_the_view

__all__ = [
    "BUCKET_KEYS",
    "PRESETS",
    "Attention",
    "CacheFormat",
    "CaptionSettings",
    "ColumnSettings",
    "Compile",
    "Compression",
    "ControlSettings",
    "Crop",
    "DatasetSettings",
    "FeatureOutput",
    "FeatureSettings",
    "ImageSettings",
    "LabelSettings",
    "MaskSettings",
    "MemberSettings",
    "PartnerSettings",
    "Precision",
    "Recipe",
    "ScheduleSettings",
    "StoredType",
    "TextSettings",
    "VaeSettings",
    "VideoSettings",
    "as_recipe",
    "load_recipe",
    "naming_the_view",
    "preset_settings",
]
