"""The section `image` says how each image is decoded and cropped."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from latent_assets.conventions import BUCKET_CROPS
from latent_assets.recipe.fields import (
    Count,
    Number,
)
from latent_assets.recipe.sections.base import Section

Crop = Literal["adm", "bilinear", "bicubic", "fast", "bucket"]

MAX_IMAGE_SIZE = 16384
BUCKET_KEYS = {"step", "max_aspect", "enlarge"}


class ImageSettings(Section):
    size: Annotated[Count, Field(le=MAX_IMAGE_SIZE)] = 256
    crop: Crop = "adm"
    flip: bool = False
    decode: Literal["corrected", "plain"] = "corrected"
    step: Count | None = None
    """The sides of the buckets are multiples of this number."""
    max_aspect: Annotated[Number, Field(ge=1)] = 4.0
    enlarge: bool = True

    @property
    def has_buckets(self) -> bool:
        return self.crop in BUCKET_CROPS

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        if not self.has_buckets and (
            changed := self.model_dump(include=BUCKET_KEYS, exclude_defaults=True)
        ):
            raise ValueError(f"has {min(changed)}, which is for `crop: bucket` only.")
        return self
