"""Checks that a source of finished moments is what the recipe declares it to be."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError, SourceError, UnreadableError
from latent_assets.media.caches import FROZEN, PickleError, stored_shape
from latent_assets.recipe import CacheFormat, Recipe
from latent_assets.recipe.file_names import system_name_of
from latent_assets.recipe.user_files import open_file, parse_json
from latent_assets.sources import KINDS, Listing, Sample, SourcePath
from latent_assets.sources.repa import CROPS, REPA_VAES

logger = logging.getLogger(__name__)

MANIFEST = "latent-assets.json"
"""What an export of ours says of itself."""

# More than one, so that an odd file is rejected and does not speak for the rest.
_FILES_PROBED = 9
_MAX_FILES_TRIED = 1000


def check_cache(recipe: Recipe, listing: Listing, vae: Conventions) -> None:
    """`vae` is the conventions of the declared model."""
    root, has_mirrors = listing.origin.root, recipe.cache_format == "npz"
    if recipe.features and not listing.is_paired:
        raise RecipeError(f"{root} holds moments but no images, so it can give no features.")
    if recipe.image.flip and not has_mirrors:
        fix = f", or encode the images anew, from {root / CROPS}" if listing.is_paired else ""
        raise RecipeError(f"{root} holds no mirrored moments. Turn image.flip off{fix}.")
    if (size := cached_image_size(recipe, listing, vae)) not in (None, recipe.image.size):
        raise RecipeError(
            f"image.size is {recipe.image.size}, but the moments in {root} are those of "
            f"{size} px through {vae['model']}. Use {size}."
        )
    logger.info("Taking over the moments in %s, as made by %s.", recipe.source[0], vae["model"])
    _compare_with_manifest(Path(recipe.source[0], system_name_of(recipe.split or "")), vae)


def as_reusing_repa(recipe: Recipe, root: SourcePath) -> Recipe:
    """The recipe for a source that turned out to be a REPA dataset."""
    vae = recipe.vae
    is_repas_preset = (recipe.preset or "repa").startswith("repa")
    is_repas_input = vae.pixel_range == (-1, 1) and recipe.image.crop != "bucket"
    if not (is_repas_preset and is_repas_input and vae.attention == "full"):
        raise RecipeError(
            f"{root} is a REPA dataset, whose moments would be reused, but the recipe asks for "
            f"others. To encode its images anew, name {root / CROPS}. "
            "If the recipe does describe its moments, set `cache_format: repa`."
        )
    if PurePath(vae.model).name not in REPA_VAES:
        logger.warning(
            "The moments of a REPA dataset are reused, so %s encodes nothing. For that, name %s.",
            vae.model,
            root / CROPS,
        )
    return recipe.model_copy(update={"cache_format": "repa"})


def _compare_with_manifest(root: Path, declared: Conventions) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError), open_file(root / MANIFEST) as file:
        found = parse_json(file.read())["columns"][0]["conventions"]
        for key in ("model", "pixel_range", "attention"):
            if found.get(key) != declared.get(key):
                logger.warning(
                    "%s gives the %s as %s, not %s.", MANIFEST, key, found[key], declared[key]
                )


def cached_image_size(recipe: Recipe, listing: Listing, vae: Conventions) -> int | None:
    """The side of the crops that the cache was made from. None for audio."""
    assert recipe.cache_format
    shape = _usual_shape(listing, recipe.cache_format, recipe.source[0])
    root, channels = recipe.source[0], vae["latent_channels"]
    if shape[0] == channels:
        raise RecipeError(
            f"the arrays in {root} have {channels} channels, as many as the latents of "
            f"{vae['model']}. So they are {FROZEN}. Encode the source again."
        )
    is_square = len(shape) == 3 and shape[1] == shape[2]
    if shape[0] != 2 * channels or not (len(shape) == 2 if recipe.audio else is_square):
        expected = "time" if recipe.audio else "side, side"
        raise RecipeError(
            f"the arrays in {root} have the shape {shape}, but the moments of {vae['model']} "
            f"have ({2 * channels}, {expected}). Check the format and the model."
        )
    return None if recipe.audio else int(shape[1] * vae["downsampling"])


def _usual_shape(listing: Listing, cache_format: CacheFormat, root: str) -> tuple[int, ...]:
    shapes: Counter[tuple[int, ...]] = Counter()
    reason: Exception | None = None
    for sample in islice(_samples(listing), _MAX_FILES_TRIED):
        try:
            shapes[stored_shape((sample.read_partner or sample.read)(), cache_format)] += 1
        except UnreadableError as error:
            reason = error
        if shapes.total() == _FILES_PROBED:
            break
    if shapes:
        return shapes.most_common(1)[0][0]
    if isinstance(reason, PickleError):
        raise RecipeError(f"the files in {root} are pickles. SA-1B's caches are {FROZEN}.")
    cause = reason or f"WebDataset's caches are {FROZEN}"
    raise SourceError(f"{root} holds no moments in the format {cache_format} ({cause}).")


def _samples(listing: Listing) -> Iterator[Sample]:
    for kind, files in listing.files.items():
        yield from KINDS[kind].open(listing.origin, files).samples()
