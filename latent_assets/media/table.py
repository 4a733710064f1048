"""This module lists the modalities, and finds the one that a recipe asks for."""

from collections.abc import Callable

from latent_assets.media.audio.modality import Audio
from latent_assets.media.contract import Modality
from latent_assets.media.images.modality import Images
from latent_assets.media.imported.modality import ImportedCache
from latent_assets.media.video.modality import Videos
from latent_assets.recipe import Recipe

# Each key is the recipe's section for that modality. `image` is always set, so it comes last.
MODALITIES: dict[str, Callable[[Recipe], Modality]] = {
    "audio": Audio,
    "video": Videos,
    "image": Images,
}


def modality_of(recipe: Recipe) -> Modality:
    section = next(section for section in MODALITIES if getattr(recipe, section))
    modality = MODALITIES[section](recipe)
    return ImportedCache(recipe, modality) if recipe.cache_format else modality
