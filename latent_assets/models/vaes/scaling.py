"""What a trainer needs to know of any VAE's moments."""

from typing import Any, cast

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError
from latent_assets.models.contract import Description
from latent_assets.models.sizes import require_multiple
from latent_assets.recipe import VaeSettings

SCALING_KEYS = {"scaling_factor", "shift_factor", "latents_mean", "latents_std"}


def posterior_conventions(
    settings: VaeSettings, channels: int, configured: dict[str, Any]
) -> Conventions:
    """`configured` is the model's own scaling, which the recipe may override."""
    scaling = {"shift_factor": None, "latents_mean": None, "latents_std": None} | configured
    given = settings.model_dump(mode="json", include=set(scaling), exclude_none=True)
    for key in ("latents_mean", "latents_std"):
        if key in given and len(given[key]) != channels:
            raise RecipeError(
                f"vae.{key} has {len(given[key])} values, "
                f"but {settings.model} has {channels} latent channels."
            )
    return {
        "model": settings.model,
        "subfolder": settings.subfolder,
        "latent_channels": channels,
        "first_half": "mean",
        "second_half": "log_variance",
        **cast(Conventions, scaling | given),
    }


def moments_shape(conventions: Conventions, image_size: int | None) -> tuple[int | None, ...]:
    """`image_size` is None for audio, whose length varies."""
    extent = [None] if image_size is None else [image_size // conventions["downsampling"]] * 2
    return 2 * conventions["latent_channels"], *extent


def describe_image_vae(
    identity: dict[str, Any], conventions: Conventions, settings: VaeSettings, image_size: int
) -> Description:
    """`identity` is what decides the values, apart from how the pixels are fed."""
    downsampling = conventions["downsampling"]
    require_multiple(image_size, downsampling, f"this VAE downsamples by {downsampling}")
    fed: Conventions = {"pixel_range": [int(bound) for bound in settings.pixel_range]}
    return Description(
        settings=identity
        | dict(fed)
        | ({"cast_pixels_first": True} if settings.cast_pixels_first else {}),
        conventions=conventions | fed,
        dimensions=("channel", "height", "width"),
        shape=moments_shape(conventions, image_size),
        is_posterior=True,
    )
