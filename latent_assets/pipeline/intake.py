"""What a recipe looks for in its source, and how it turns that into arrays."""

from pathlib import Path
from typing import Any

from latent_assets.media import AudioLoader, CacheLoader, ImageLoader, Loader, PairLoader
from latent_assets.media.audio import Target
from latent_assets.models import moments_shape
from latent_assets.recipe import Recipe
from latent_assets.sources import (
    AUDIO,
    IMAGES,
    NPY_FILES,
    NPZ_FILES,
    LabelMap,
    Listing,
    Rules,
    list_source,
)


def list_recipe_source(recipe: Recipe) -> Listing:
    content = AUDIO if recipe.audio else IMAGES
    if recipe.cache_format:
        content = NPZ_FILES if recipe.cache_format == "npz" else NPY_FILES
    label_map = LabelMap(Path(recipe.label_map)) if recipe.label_map else None
    rules = Rules(content, recipe.members, label_map)
    return list_source(recipe.source, recipe.split, recipe.store, rules)


def choose_loader(recipe: Recipe, listing: Listing, vae: dict[str, Any]) -> Loader:
    """`vae` is the conventions of the moments."""
    if recipe.cache_format:
        shape = moments_shape(vae, None if recipe.audio else recipe.image.size)
        cache = CacheLoader(recipe.cache_format, shape)
        return PairLoader(recipe.image, cache) if listing.is_paired else cache
    if recipe.audio:
        rate, channels, hop = vae["sampling_rate"], vae["audio_channels"], vae["downsampling"]
        return AudioLoader(Target(rate, channels, hop, recipe.audio.max_seconds))
    return ImageLoader(recipe.image)
