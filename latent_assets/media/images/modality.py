"""The image modality decodes each file, crops it, and offers the crop and its mirror image.

A recipe with further views has a `ViewsLoader`, which cuts all their crops from one decoded image.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latent_assets.conventions import MAIN_VIEW, Conventions
from latent_assets.errors import UnreadableError, get_logger
from latent_assets.media.contract import (
    INPUT,
    Decoded,
    Display,
    Loader,
    Modality,
    View,
    describe_counts,
)
from latent_assets.media.images.buckets import (
    crop_settings,
    describe_buckets,
    geometry_into,
    require_resizer,
    with_bucket_defaults,
)
from latent_assets.media.images.crops import CROP_METHODS
from latent_assets.media.images.decoding import Picture, decode_image, decoded_size, decoders_in_use
from latent_assets.media.images.resizing import Pixels, Sides
from latent_assets.recipe import ImageSettings, Recipe
from latent_assets.sources import IMAGES, Listing

logger = get_logger(__name__)

# Raise this version when a change to decoding or cropping changes the values.
_CODE_VERSION = 1
_DECODING_CRITERIA = {"corrected": "corrected", "plain": "plain, compared with corrected"}
_OF_A_VIEW = "view "
# A dataset of mixed shapes fills about this many buckets.
_USUAL_BUCKETS = 50


@dataclass(frozen=True)
class ImageLoader(Loader):
    """This loader gives a crop of (height, width, 3) in uint8. Buckets need `settings.step`."""

    settings: ImageSettings
    resizes_with_alpha: bool = False
    """If True, the alpha channel weighs the colours during resizing, as it does in a trainer."""

    @property
    def samples_per_call(self) -> int:
        return 4 if self.settings.has_buckets else 16  # Buckets tend to be large.

    @property
    def criteria(self) -> str:
        image = self.settings
        if not image.has_buckets:
            return _DECODING_CRITERIA[image.decode]
        # The crop boxes in a sample table depend on the buckets.
        return f"{_DECODING_CRITERIA[image.decode]}, {describe_buckets(image)}"

    def accepts_what_passed(self, criteria: str) -> bool:
        return _lacks_only_views(self.criteria, criteria)

    def decoders(self) -> str:
        return decoders_in_use()

    @property
    def side_needed(self) -> int | None:
        """Return the side down to which a JPEG may be reduced, or None if it is decoded whole."""
        image = self.settings
        return image.size if CROP_METHODS[image.crop].takes_reduced_jpegs else None

    def load(self, *files: bytes | Image.Image) -> Decoded:
        return self.cut(self.picture_of(*files))

    def picture_of(self, file: bytes | Image.Image) -> Picture:
        is_corrected = self.settings.decode == "corrected"
        return decode_image(file, corrected=is_corrected, side_needed=self.side_needed)

    def cut(self, picture: Picture) -> Decoded:
        pixels, box = CROP_METHODS[self.settings.crop].cut(self._to_resize(picture), self.settings)
        return Decoded({INPUT: _without_alpha(pixels)}, picture.would_differ, box)

    def cut_into(self, picture: Picture, bucket: Sides) -> Decoded:
        """Cut a picture of any size to a given bucket, in the manner of the settings' crop."""
        geometry = geometry_into(self.settings, picture.image.size, bucket)
        pixels = geometry.cut(self._to_resize(picture).image)
        return Decoded({INPUT: _without_alpha(pixels)}, picture.would_differ, geometry.box)

    def _to_resize(self, picture: Picture) -> Picture:
        stored = picture.stored
        if not (self.resizes_with_alpha and stored and stored.has_transparency_data):
            return picture
        if self.settings.crop == "musubi" and stored.mode != "RGBA":
            return picture  # musubi converts the other modes to RGB first.
        return Picture(stored.convert("RGBA"))


def _without_alpha(pixels: Pixels) -> Pixels:
    return np.ascontiguousarray(pixels[..., :3]) if pixels.shape[2:] == (4,) else pixels


@dataclass(frozen=True)
class ViewsLoader(Loader):
    """This loader gives each view exactly the crop that the view's own loader would give.

    Views share a decoded image, unless they differ in `decode`, or `crop: fast` reduces a JPEG for
    one of them. A file that one view rejects is rejected for all, so the columns stay aligned.
    """

    loaders: Mapping[str, ImageLoader]

    @property
    def samples_per_call(self) -> int:
        fewest = min(loader.samples_per_call for loader in self.loaders.values())
        return max(fewest // len(self.loaders), 1)

    @property
    def criteria(self) -> str:
        """Return the main view's criteria, followed by what the other views add to them.

        A square view that decodes as the main one does adds nothing, so the sample tables stay.
        """
        main = self.loaders[MAIN_VIEW]
        parts = [main.criteria]
        if any(other.settings.decode != main.settings.decode for other in self.loaders.values()):
            parts.append("both corrected and plain")
        for view, loader in sorted(self.loaders.items()):
            if view != MAIN_VIEW and loader.settings.has_buckets:
                parts.append(f"{_OF_A_VIEW}{view}: {loader.criteria}")
        return "; ".join(parts)

    def accepts_what_passed(self, criteria: str) -> bool:
        return _lacks_only_views(self.criteria, criteria)

    def decoders(self) -> str:
        return decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        return self.loaders[MAIN_VIEW].load(*files)

    def load_views(self, *files: bytes, views: Collection[str] | None = None) -> dict[str, Decoded]:
        (file,) = files
        wanted = {v: loader for v, loader in self.loaders.items() if views is None or v in views}
        sides = {loader.side_needed for loader in wanted.values()}
        sizes = {side: decoded_size(file, side) for side in sides} if len(sides) > 1 else {}
        pictures: dict[Hashable, Picture] = {}
        decoded = {}
        for view, loader in wanted.items():
            decoding = loader.settings.decode, sizes.get(loader.side_needed) or loader.side_needed
            try:
                if decoding not in pictures:
                    pictures[decoding] = loader.picture_of(file)
                decoded[view] = loader.cut(pictures[decoding])
            except UnreadableError as reason:
                if view == MAIN_VIEW:
                    raise
                raise UnreadableError(f"in the view {view}, {reason}") from None
        return decoded


def _lacks_only_views(criteria: str, earlier: str) -> bool:
    """Tell whether the criteria are the earlier ones, except for bucket views that have gone."""
    now, before = set(criteria.split("; ")), set(earlier.split("; "))
    return now <= before and all(part.startswith(_OF_A_VIEW) for part in before - now)


class Images(Modality):
    file_types = IMAGES
    one_sample = "an image"

    def __init__(self, recipe: Recipe) -> None:
        self._settings = image = recipe.cropping
        self.image_size = image.size
        self.pixels_per_sample = image.size**2
        self.usual_shapes = _USUAL_BUCKETS if image.has_buckets and image.buckets != "one" else 1
        # musubi always resizes an alpha channel with the colours, and kohya does so for a mask.
        has_alpha_mask = bool(recipe.mask and recipe.mask.alpha)
        keeps_alpha = image.crop == "musubi" or (image.crop == "kohya" and has_alpha_mask)
        self._resizes_with_alpha = keeps_alpha and image.decode == "plain"

    def loader(self, listing: Listing | None, vae: Conventions) -> ImageLoader:
        require_resizer(self._settings)
        return ImageLoader(with_bucket_defaults(self._settings, vae), self._resizes_with_alpha)

    def views(self, vae: Conventions) -> list[View]:
        image = with_bucket_defaults(self._settings, vae)
        further: dict[str, Any] = {"code_version": _CODE_VERSION}
        if self._resizes_with_alpha:
            further["resized_with_alpha"] = True

        def view(name: str, is_mirrored: bool) -> View:
            # `flip` itself is left out, so that turning it on keeps the plain columns.
            shown = crop_settings(image) | {"mirrored": is_mirrored}
            settings = {"image": shown | further}
            return View(name, settings, cast(Conventions, shown), is_mirrored=is_mirrored)

        return [view("", False), view("flip", True)] if image.flip else [view("", False)]

    def report_differences(
        self, counts: Mapping[str, int], keys: Sequence[str], samples: int
    ) -> None:
        logger.warning(
            "`decode: plain` stores %s of %s images otherwise than a viewer shows them (%s). "
            "`decode: corrected` mends that, but departs from the published recipes.",
            f"{sum(counts.values()):,}",
            f"{samples:,}",
            describe_counts(counts),
        )

    def display(self, vae: Conventions) -> Display:
        def of_decoded(image: NDArray[Any]) -> NDArray[Any]:
            return image.transpose(1, 2, 0).clip(0, 1)

        return Display(lambda crop: crop.astype(np.float32) / 255, of_decoded)
