"""An imported cache is a source of finished moments, of images or of audio.

Nothing in a cache says what made it, so this modality checks it against what the recipe declares.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from typing import ClassVar

import numpy as np

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError, SourceError, UnreadableError, get_logger
from latent_assets.media.contract import INPUT, Arrays, Decoded, Display, Loader, Modality, View
from latent_assets.media.images.decoding import decode_image, decoders_in_use
from latent_assets.media.imported.files import (
    FROZEN,
    PickleError,
    check_shape,
    read_moments,
    read_pixels,
    stored_shape,
)
from latent_assets.models.contract import moments_shape
from latent_assets.recipe import CacheFormat, ImageSettings, Recipe
from latent_assets.recipe.file_names import system_name_of
from latent_assets.recipe.user_files import open_file, parse_json
from latent_assets.sources import KINDS, NPY_FILES, NPZ_FILES, Listing, Sample, SourcePath
from latent_assets.sources.repa import CROPS, REPA_VAES

logger = get_logger(__name__)

MANIFEST = "latent-assets.json"
"""Each of our exports describes itself in a file of this name."""
# The shape is chosen by a vote among several files, so that one outlier cannot decide it.
_FILES_PROBED = 9
_MAX_FILES_TRIED = 1000


@dataclass(frozen=True)
class CacheLoader(Loader):
    """This loader reads another tool's moments, which must match `shape`. None is a wildcard."""

    samples_per_call: ClassVar[int] = 32
    format: CacheFormat
    shape: tuple[int | None, ...]

    @property
    def criteria(self) -> str:
        return f"CacheLoader(format={self.format!r}, shape={self.shape})"

    def decoders(self) -> str:
        return ""

    def load(self, *files: bytes) -> Decoded:
        columns = read_moments(files[0], self.format)
        for moments in columns.values():
            check_shape(moments, self.shape)
        return Decoded(columns)


@dataclass(frozen=True)
class PairLoader(Loader):
    """This loader gives a REPA dataset's image, which is cropped already, with its moments."""

    samples_per_call: ClassVar[int] = 8
    settings: ImageSettings
    cache: CacheLoader

    @property
    def criteria(self) -> str:
        return f"{self.settings.decode}, {self.settings.size} px, {self.cache.criteria}"

    def decoders(self) -> str:
        return decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        crop, moments = files
        if crop.startswith(np.lib.format.MAGIC_PREFIX):
            pixels, would_differ = read_pixels(crop), None
        else:
            picture = decode_image(crop, corrected=self.settings.decode == "corrected")
            pixels, would_differ = np.asarray(picture.image), picture.would_differ
        height, width = pixels.shape[:2]
        if not height == width == self.settings.size:
            raise UnreadableError(
                f"not of the size {self.settings.size}: it is {width}x{height} (width x height)"
            )
        return Decoded({INPUT: pixels, **self.cache.load(moments).arrays}, would_differ)


class ImportedCache(Modality):
    """This modality reads a cache. `original` is the modality of the encoded samples."""

    is_imported = True

    def __init__(self, recipe: Recipe, original: Modality) -> None:
        assert recipe.cache_format
        self._recipe = recipe
        self._format = recipe.cache_format
        self._original = original
        self.file_types = NPZ_FILES if self._format == "npz" else NPY_FILES
        self.one_sample = original.one_sample
        self.image_size = original.image_size
        self.pixels_per_sample = original.pixels_per_sample

    def loader(self, listing: Listing | None, vae: Conventions) -> Loader:
        cache = CacheLoader(self._format, moments_shape(vae, self.image_size))
        return PairLoader(self._recipe.image, cache) if listing and listing.is_paired else cache

    def views(self, vae: Conventions) -> list[View]:
        return self._original.views(vae)

    def display(self, vae: Conventions) -> Display:
        return self._original.display(vae)

    def report_differences(
        self, counts: Mapping[str, int], keys: Sequence[str], samples: int
    ) -> None:
        self._original.report_differences(counts, keys, samples)

    def latent_steps(self, arrays: Arrays, vae: Conventions) -> int:
        return 0 if self.image_size else int(arrays["moments"].shape[-1])

    def check_source(self, listing: Listing, vae: Conventions) -> None:
        recipe, root = self._recipe, listing.origin.root
        if recipe.features and not listing.is_paired:
            raise RecipeError(f"{root} holds moments but no images, so it can give no features.")
        if recipe.image.flip and self._format != "npz":
            fix = f", or encode the images anew, from {root / CROPS}" if listing.is_paired else ""
            raise RecipeError(f"{root} holds no mirrored moments. Turn image.flip off{fix}.")
        size = cached_image_size(recipe, listing, vae)
        if size != self.image_size:
            raise RecipeError(
                f"image.size is {self.image_size}, but the moments in {root} are those of "
                f"{size} px through {vae['model']}. Use {size}."
            )
        logger.info(
            "Taking over the moments in %s, as made by %s.", recipe.source_names[0], vae["model"]
        )
        _compare_with_manifest(
            Path(recipe.source_names[0], system_name_of(recipe.split or "")), vae
        )


def as_reusing_repa(recipe: Recipe, root: SourcePath) -> Recipe:
    """Adapt the recipe to a source that has turned out to be a REPA dataset, with moments."""
    vae = recipe.vae
    further = [f"`{key}`" for key in ("views", "controls", "mask") if getattr(recipe, key)]
    if vae is None or further:
        asked = further[0] if further else "`vae: none`"
        raise RecipeError(
            f"{root} is a REPA dataset, whose moments would be reused, but the recipe has {asked}. "
            f"To encode its images anew, name {root / CROPS}."
        )
    is_repas_preset = (recipe.preset or "repa").startswith("repa")
    is_repas_input = vae.pixel_range == (-1, 1) and not recipe.image.has_buckets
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
    """Return the side of the crops that the cache was made from, or None for audio."""
    assert recipe.cache_format
    shape = _usual_shape(listing, recipe.cache_format, recipe.source_names[0])
    root, channels = recipe.source_names[0], vae["latent_channels"]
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
