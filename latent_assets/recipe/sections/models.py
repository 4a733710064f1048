"""The sections `vae` and `features` name the models that encode each sample."""

from typing import Any, Literal, Self

from pydantic import (
    model_validator,
)

from latent_assets.recipe.fields import (
    ColumnName,
    Count,
    ModelLocation,
    Number,
    PixelRange,
    Positive,
)
from latent_assets.recipe.sections.factories import FactorySettings

Attention = Literal["full", "neighborhood", "none"]
Precision = Literal["auto", "float32", "tf32", "float16", "bfloat16"]
FeatureOutput = Literal["patches", "class_and_patches", "class", "pooled"]
FloatType = Literal["float16", "float32"]
StoredType = Literal[FloatType, "int8"]


class VaeSettings(FactorySettings):
    model: ModelLocation = "stabilityai/sd-vae-ft-mse"
    subfolder: str | None = None
    revision: str | None = None
    variant: str | None = None
    attention: Attention = "full"
    pixel_range: PixelRange = (-1, 1)
    cast_pixels_first: bool = False
    """If True, pixels are cast to half precision before they are scaled to `pixel_range`."""
    tiling: bool | None = None
    """If True, a video VAE encodes large frames in overlapping tiles, which changes the values."""
    assumed_scaling_factor: Positive | None = None
    """This factor applies to a 4-channel checkpoint that could be SD 1.x's or SDXL's."""
    # These four keys replace the values in the model's config.
    scaling_factor: Positive | None = None
    shift_factor: Number | None = None
    latents_mean: tuple[Number, ...] | None = None
    latents_std: tuple[Positive, ...] | None = None

    later_keys = (*FactorySettings.later_keys, "tiling")
    not_for_factories = (
        *("subfolder", "revision", "variant", "tiling"),
        *("attention", "cast_pixels_first", "assumed_scaling_factor"),
    )

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if not self.factory and self.pixel_range not in ((-1, 1), (0, 1)):
            raise ValueError(
                f"has the pixel_range {list(self.pixel_range)}. Use [-1, 1] or [0, 1]."
            )
        if (self.latents_mean is None) != (self.latents_std is None):
            raise ValueError("has only one of latents_mean and latents_std. Give both or neither.")
        return self


class FeatureSettings(FactorySettings):
    name: ColumnName
    """The column is stored under this name."""
    model: str | None = None
    """This encoder computes the column, if the name is not itself an encoder's."""
    weights: ModelLocation | None = None
    output: FeatureOutput | None = None
    """The column holds this part of the encoder's result. The default is `patches`."""
    storage: StoredType | None = None
    input_size: Count | None = None
    """A `timm:` model gets square images of this size instead of its training size."""
    pixel_range: PixelRange | None = None
    """A factory's module takes pixels in this range. The default is [-1, 1]."""

    later_keys = (*FactorySettings.later_keys, "pixel_range", "output")
    only_for_factories = (*FactorySettings.only_for_factories, "pixel_range")
    not_for_factories = ("weights", "input_size", "output")

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data
