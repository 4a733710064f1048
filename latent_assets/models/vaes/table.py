"""The classes of autoencoder that work. diffusers' have no common input, output or scaling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from latent_assets.models.contract import Vae
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes import flux2, kl
from latent_assets.models.vaes.whole import WholeVae, describe_dc, describe_video
from latent_assets.recipe import VaeSettings

# Each takes the files, the config, the recipe's settings and the crop's side.
IMAGE_VAES: dict[str, Callable[[ModelFiles, dict[str, Any], VaeSettings, int], Vae]] = {
    kl.CLASS: kl.KlVae,
    flux2.CLASS: flux2.Flux2Vae,
    "AutoencoderKLQwenImage": partial(WholeVae, describe_video),
    "AutoencoderKLWan": partial(WholeVae, describe_video),
    "AutoencoderDC": partial(WholeVae, describe_dc),
}
