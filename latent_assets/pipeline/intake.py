"""What a recipe looks for in its source, and how it turns that into arrays."""

from pathlib import Path

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError
from latent_assets.media import (
    AudioLoader,
    BucketLoader,
    Buckets,
    CacheLoader,
    ImageLoader,
    Loader,
    PairLoader,
)
from latent_assets.media.audio import Target
from latent_assets.models import moments_shape
from latent_assets.models.sizes import require_multiple
from latent_assets.recipe import ImageSettings, Recipe
from latent_assets.sources import (
    AUDIO,
    IMAGES,
    NPY_FILES,
    NPZ_FILES,
    CaptionRules,
    LabelMap,
    Listing,
    SourceOptions,
    list_source,
)

_COARSEST_STEP = 64
_STEPS_PER_SIDE = 16


def list_recipe_source(recipe: Recipe) -> Listing:
    content = AUDIO if recipe.audio else IMAGES
    if recipe.cache_format:
        content = NPZ_FILES if recipe.cache_format == "npz" else NPY_FILES
    label_map = LabelMap(Path(recipe.label_map)) if recipe.label_map else None
    captions = CaptionRules(
        recipe.captions is not False,
        recipe.needs_captions,
        recipe.members.caption,
        recipe.columns.caption,
    )
    rules = SourceOptions(
        content, recipe.members, label_map, recipe.columns, captions, recipe.strict
    )
    return list_source(recipe.source, recipe.split, recipe.store, rules)


def choose_loader(recipe: Recipe, listing: Listing, vae: Conventions) -> Loader:
    """`vae` is the conventions of the moments."""
    if recipe.cache_format:
        shape = moments_shape(vae, None if recipe.audio else recipe.image.size)
        cache = CacheLoader(recipe.cache_format, shape)
        return PairLoader(recipe.image, cache) if listing.is_paired else cache
    if recipe.audio:
        rate, channels, hop = vae["sampling_rate"], vae["audio_channels"], vae["downsampling"]
        return AudioLoader(Target(rate, channels, hop, recipe.audio.max_seconds))
    buckets = buckets_of(recipe.image, vae)
    return BucketLoader(recipe.image.decode, buckets) if buckets else ImageLoader(recipe.image)


def buckets_of(image: ImageSettings, vae: Conventions) -> Buckets | None:
    if image.crop != "bucket":
        return None
    needed = vae["downsampling"] * vae.get("fold", 1)
    # Denoisers take patches of 2x2 latents, and a coarser step makes for fuller buckets.
    step = image.step or 2 * vae["downsampling"]
    while not image.step and 2 * step <= min(_COARSEST_STEP, image.size / _STEPS_PER_SIDE):
        if image.size % (2 * step):
            break
        step *= 2
    if step % needed:
        raise RecipeError(f"image.step is {step}, but this VAE needs a multiple of {needed}.")
    require_multiple(image.size, step, f"the buckets' sides are multiples of {step} (image.step)")
    return Buckets(image.size, step, image.max_aspect, image.enlarge)
