"""The section `image` says how each image is decoded and cropped."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from latent_assets.conventions import BUCKET_CROPS
from latent_assets.recipe.fields import Count, Number
from latent_assets.recipe.sections.base import Section

Crop = Literal["adm", "bilinear", "bicubic", "fast", "bucket", "kohya", "musubi", "whole"]

MAX_IMAGE_SIZE = 16384
BUCKET_KEYS = {"step", "max_aspect", "enlarge"}
"""These keys are those of `crop: bucket`."""
_KEYS_OF_CROPS = {
    "bucket": BUCKET_KEYS,
    "kohya": {"step", "enlarge", "resolution", "buckets", "min_side", "max_side"},
    "musubi": {"step", "enlarge", "resolution", "buckets"},
    "whole": {"step", "resolution"},
}
# Every VAE takes squares whose side is a multiple of this number.
_SIZE_STEP = 64

_Side = Annotated[Count, Field(le=MAX_IMAGE_SIZE)]


def keys_of_other_crops(crop: str) -> set[str]:
    """Return the keys of `image` that this crop does not use."""
    return set[str]().union(*_KEYS_OF_CROPS.values()) - _KEYS_OF_CROPS.get(crop, set())


class ImageSettings(Section):
    later_keys = ("resolution", "buckets", "min_side", "max_side")

    size: _Side = 256
    crop: Crop = "adm"
    flip: bool = False
    decode: Literal["corrected", "plain"] = "corrected"
    step: Count | None = None
    """The sides of the buckets are multiples of this number."""
    max_aspect: Annotated[Number, Field(ge=1)] = 4.0
    enlarge: bool = True
    resolution: tuple[_Side, _Side] | None = None
    """This width and height take the place of `size` squared, and `size` follows from them."""
    buckets: Literal["list", "one", "control", "trim"] | None = None
    """A trainer's crop takes a bucket from its `list` by default, or has only `one` bucket.

    `control` and `trim` are musubi's rules for control images.
    """
    min_side: _Side | None = None
    max_side: _Side | None = None

    @property
    def has_buckets(self) -> bool:
        return self.crop in BUCKET_CROPS

    @property
    def sides(self) -> tuple[int, int]:
        """Return the width and the height whose area the crops have, or stay near."""
        return self.resolution or (self.size, self.size)

    @model_validator(mode="before")
    @classmethod
    def _derive_the_size(cls, data: Any) -> Any:
        """Set `size` from a `resolution`, since batch sizes and models go by a square's side."""
        match data:
            case {"resolution": [int(width), int(height)]} if min(width, height) > 0:
                side = min(math.isqrt(width * height), MAX_IMAGE_SIZE)
                return data | {"size": max(round(side / _SIZE_STEP), 1) * _SIZE_STEP}
            case {"resolution": resolution} if resolution is not None:
                raise ValueError(
                    f"has the resolution {resolution!r:.60}, which should be a width and a height, "
                    "such as [960, 544]. For a square, set `size`."
                )
        return data

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        unused = keys_of_other_crops(self.crop)
        if changed := self.model_dump(include=unused, exclude_defaults=True):
            key = min(changed)
            crops = [f"`crop: {crop}`" for crop, keys in _KEYS_OF_CROPS.items() if key in keys]
            raise ValueError(f"has {key}, which is for {' or '.join(crops)} only.")
        if self.crop == "kohya" and self.buckets in ("control", "trim"):
            raise ValueError(f"has `buckets: {self.buckets}`, which is for `crop: musubi` only.")
        return self
