"""FLUX.2's VAE: a KL autoencoder whose latents are folded, and then scaled by a batch norm."""

from dataclasses import replace
from typing import Any

import numpy as np

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.checkpoints import read_vector, tensor_shapes
from latent_assets.models.repository import ModelFiles
from latent_assets.models.sizes import require_multiple
from latent_assets.models.vaes.kl import KlVae
from latent_assets.models.vaes.kl_keys import KL_KEYS
from latent_assets.models.vaes.scaling import SCALING_KEYS
from latent_assets.recipe import VaeSettings

CLASS = "AutoencoderKLFlux2"

FOLD = 2
MEAN, _VARIANCE = "bn.running_mean", "bn.running_var"


class Flux2Vae(KlVae):
    def __init__(
        self, files: ModelFiles, config: dict[str, Any], settings: VaeSettings, image_size: int
    ) -> None:
        if given := settings.model_dump(include=SCALING_KEYS, exclude_none=True):
            raise RecipeError(
                f"vae.{min(given)} is set, but {settings.model} keeps its scaling in its weights. "
                "Leave it out; `normalize` has other choices."
            )
        super().__init__(files, config, settings, image_size)
        conventions = self.description.conventions
        step = FOLD * conventions["downsampling"]
        require_multiple(image_size, step, f"this VAE's latents are folded from patches of {step}")
        prefix = KL_KEYS.prefix_in(tensor_shapes(files.weights[0]))
        mean, variance = (read_vector(files.weights, prefix + name) for name in (MEAN, _VARIANCE))
        if not len(mean) == len(variance) == FOLD**2 * conventions["latent_channels"]:
            raise ModelError(f"the batch norm of {settings.model} is not one of 2x2 patches.")
        scaling: Conventions = {
            "fold": FOLD,
            "scaling_factor": 1.0,
            "latents_mean": mean.tolist(),
            "latents_std": np.sqrt(variance + config.get("batch_norm_eps", 1e-4)).tolist(),
        }
        self.description = replace(self.description, conventions=conventions | scaling)
