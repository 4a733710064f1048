"""Any diffusers `AutoencoderKL`, described from its files alone."""

import logging
from pathlib import Path
from typing import Any

from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import find_files
from latent_assets.models.sizes import require_multiple
from latent_assets.recipe import VaeSettings

logger = logging.getLogger(__name__)

DEMO_VAE = "builtin:tiny"
_DEMO_FOLDER = Path(__file__).parent / "tiny"

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1

# The config keys that shape the encoder, and those that a trainer needs, with diffusers' defaults.
_ENCODER_CONFIG = {
    "in_channels": 3,
    "down_block_types": ["DownEncoderBlock2D"],
    "block_out_channels": [64],
    "layers_per_block": 1,
    "act_fn": "silu",
    "latent_channels": 4,
    "norm_num_groups": 32,
    "use_quant_conv": True,
    "mid_block_add_attention": True,
}
_NORMALIZATION_CONFIG = {
    "scaling_factor": 0.18215,
    "shift_factor": None,
    "latents_mean": None,
    "latents_std": None,
}


class KlVae:
    def __init__(self, settings: VaeSettings, image_size: int) -> None:
        self._files = find_files(
            _location(settings.model),
            _weight_names(settings.variant),
            settings.subfolder,
            settings.revision,
        )
        self._encoder_config = self._configured(_ENCODER_CONFIG)
        self._check_class(settings.model)
        downsampling = 2 ** (len(self._encoder_config["down_block_types"]) - 1)
        require_multiple(image_size, downsampling, f"this VAE downsamples by {downsampling}")
        pixel_range = [-1, 1]
        self.description = Description(
            settings={
                "class": "AutoencoderKL",
                "config": self._encoder_config,
                "weights": self._files.digest(),
                "attention": settings.attention,
                "pixel_range": pixel_range,
                "code_version": _CODE_VERSION,
            },
            conventions={
                "model": settings.model,
                "subfolder": settings.subfolder,
                "revision": self._files.commit,
                "demo_model": settings.model == DEMO_VAE,
                "pixel_range": pixel_range,
                "downsampling": downsampling,
                "first_half": "mean",
                "second_half": "log_variance",
                **self._configured(_NORMALIZATION_CONFIG),
            },
            dimensions=("channel", "height", "width"),
            is_posterior=True,
        )

    def load(self) -> Network:
        from latent_assets.models.vae_network import load_encoder

        if self.description.conventions["demo_model"]:
            logger.warning("%s is a demo model. Do not train on its latents in earnest.", DEMO_VAE)
        return load_encoder(self._files, self._encoder_config)

    def _configured(self, defaults: dict[str, Any]) -> dict[str, Any]:
        return {key: self._files.config.get(key, default) for key, default in defaults.items()}

    def _check_class(self, name: str) -> None:
        found = self._files.config.get("_class_name")
        if found != "AutoencoderKL":
            raise ModelError(
                f"the config of {name} names the class {found}. Only AutoencoderKL is supported."
            )
        if (channels := self._encoder_config["in_channels"]) != 3:
            raise ModelError(f"{name} takes {channels} channels, but images are given as RGB.")


def _location(model: str) -> str:
    if model == DEMO_VAE:
        return str(_DEMO_FOLDER)
    if model.startswith("builtin:"):
        raise RecipeError(f"vae.model is {model!r}, but the only built-in model is {DEMO_VAE}.")
    return model


def _weight_names(variant: str | None) -> list[str]:
    stem, infix = "diffusion_pytorch_model", f".{variant}" if variant else ""
    return [
        f"{stem}{infix}.safetensors",
        f"{stem}.safetensors.index{infix}.json",
        f"{stem}{infix}.bin",
    ]
