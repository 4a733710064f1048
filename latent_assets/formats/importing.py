"""An import is a run whose source holds moments: it resumes, rejects and publishes like any."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from latent_assets.errors import RecipeError, StoreError
from latent_assets.formats.table import find_format
from latent_assets.media import FROZEN, cached_image_size
from latent_assets.models import declared_vae
from latent_assets.pipeline import (
    PreparedRecipe,
    list_recipe_source,
    prepare_run,
)
from latent_assets.recipe import CacheFormat, load_recipe, preset_settings
from latent_assets.sources.repa import CROPS, MOMENTS
from latent_assets.store import Ledger

logger = logging.getLogger(__name__)

_SIGNS_OF_SAMPLES = (
    "latents*.safetensors",
    "*/latents*.safetensors",
    "avg/val.pt",
    "../avg/val.pt",
)


def open_import(cache: Path, format_name: str, declared: Mapping[str, Any]) -> PreparedRecipe:
    """`declared` is recipe settings: the `store`, and a `preset` or a `vae` that made the cache."""
    usual_preset = find_format(format_name).presets[0]
    _refuse_samples(cache, format_name)
    if "preset" not in declared and "vae" not in declared:
        raise RecipeError(
            "a cache does not say what made it. Give --preset or --vae-path; "
            f"for {format_name}, that is usually `--preset {usual_preset}`."
        )
    only_moments = (cache / MOMENTS).is_dir() and not (cache / CROPS).is_dir()
    settings = {
        "preset": usual_preset,
        **declared,
        "source": str(cache / MOMENTS if only_moments else cache),
        "cache_format": format_name,
        "features": [],
    }
    if "image" in preset_settings(settings["preset"]):
        settings["image"] = {"flip": format_name == "npz"}
    # The format's own type, whatever the preset would store.
    settings["storage"] = "float16" if format_name == "audio-npy" else "float32"
    recipe = load_recipe(None, settings)
    _refuse_to_replace(recipe.store)

    listing = list_recipe_source(recipe)
    size = cached_image_size(recipe, listing, declared_vae(recipe.vae, bool(recipe.audio)))
    if size and size != recipe.image.size:
        if "preset" in declared:
            logger.warning("The cache is for %d px, not the preset's %d.", size, recipe.image.size)
        recipe = recipe.model_copy(update={"image": recipe.image.model_copy(update={"size": size})})
    return prepare_run(recipe, listing)


def _refuse_samples(cache: Path, format_name: str) -> None:
    has_signs = any(any(cache.glob(sign)) for sign in _SIGNS_OF_SAMPLES)
    if has_signs or format_name not in get_args(CacheFormat):
        subject = str(cache) if has_signs else f"the format {format_name}"
        raise RecipeError(f"{subject} holds {FROZEN}. Encode the source again, with `run`.")


def _refuse_to_replace(store: str) -> None:
    published = Ledger(store).snapshots.newest()
    if published and not all(column.is_imported for column in published.record.columns):
        raise StoreError(
            f"{store} has encoded columns, which an import would take from its readers. "
            "Choose another path."
        )
