"""Any diffusers `AutoencoderKL`, described from its files alone."""

import logging
from typing import TYPE_CHECKING, Any

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError
from latent_assets.models.contract import Network
from latent_assets.models.repository import ModelFiles, configured
from latent_assets.models.vaes.scaling import describe_image_vae, posterior_conventions
from latent_assets.recipe import VaeSettings

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

logger = logging.getLogger(__name__)

CLASS = "AutoencoderKL"
DEMO_VAE = "builtin:tiny"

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
_SCALING_CONFIG = {
    "scaling_factor": 0.18215,
    "shift_factor": None,
    "latents_mean": None,
    "latents_std": None,
}


class KlVae:
    def __init__(
        self, files: ModelFiles, config: dict[str, Any], settings: VaeSettings, image_size: int
    ) -> None:
        self._files = files
        self._settings = settings
        self._encoder_config = configured(config, _ENCODER_CONFIG)
        if (channels := self._encoder_config["in_channels"]) != 3:
            raise ModelError(
                f"{settings.model} takes {channels} channels, but images are given as RGB."
            )
        described = conventions(config, settings) | {"revision": files.commit}
        identity = {
            "class": CLASS,
            "config": self._encoder_config,
            "weights": files.digest(),
            "attention": settings.attention,
            "code_version": _CODE_VERSION,
        }
        self.description = describe_image_vae(identity, described, settings, image_size)

    def load(self) -> Network:
        from latent_assets.models.vaes.kl_network import load_encoder

        if self.description.conventions["demo_model"]:
            logger.warning("%s is a demo model. Do not train on its latents in earnest.", DEMO_VAE)
        return load_encoder(self._files, self._encoder_config, self._settings)

    def load_decoder(self) -> "Decoder":
        from latent_assets.models.vaes.decoders import load_kl_decoder

        return load_kl_decoder(self._files, self._encoder_config, self._settings.pixel_range)


def conventions(config: dict[str, Any], settings: VaeSettings) -> Conventions:
    encoder, scaling = configured(config, _ENCODER_CONFIG), configured(config, _SCALING_CONFIG)
    return {
        **posterior_conventions(settings, encoder["latent_channels"], scaling),
        "demo_model": settings.model == DEMO_VAE,
        "attention": settings.attention,
        "pixel_range": [int(bound) for bound in settings.pixel_range],
        "downsampling": 2 ** (len(encoder["down_block_types"]) - 1),
    }
