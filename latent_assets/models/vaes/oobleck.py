"""A diffusers `AutoencoderOobleck`, such as Stable Audio's, described from its files alone."""

import math
from typing import TYPE_CHECKING, Any

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError
from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import ModelFiles, configured
from latent_assets.models.vaes.scaling import moments_shape, posterior_conventions
from latent_assets.recipe import VaeSettings

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

CLASS = "AutoencoderOobleck"

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1

# With diffusers' defaults.
_ENCODER_CONFIG = {
    "encoder_hidden_size": 128,
    "audio_channels": 2,
    "downsampling_ratios": [2, 4, 4, 8, 8],
    "channel_multiples": [1, 2, 4, 8, 16],
}
_SAMPLING_RATE = 44100
_SETTINGS_FOR_IMAGES = {"attention", "pixel_range", "cast_pixels_first"}


class OobleckVae:
    def __init__(self, files: ModelFiles, settings: VaeSettings) -> None:
        self._files = files
        self._encoder_config = configured(files.config, _ENCODER_CONFIG)
        described = conventions(files.config, settings) | {"revision": files.commit}
        self.description = Description(
            settings={
                "class": CLASS,
                "config": self._encoder_config,
                "sampling_rate": described["sampling_rate"],
                "weights": files.digest(),
                "code_version": _CODE_VERSION,
            },
            conventions=described,
            dimensions=("channel", "time"),
            shape=moments_shape(described, None),
            is_posterior=True,
        )

    def load(self) -> Network:
        from latent_assets.models.vaes.oobleck_network import load_encoder

        return load_encoder(self._files, self._encoder_config)

    def load_decoder(self) -> "Decoder":
        from latent_assets.models.vaes.decoders import load_oobleck_decoder

        return load_oobleck_decoder(self._files, self._encoder_config)


def conventions(config: dict[str, Any], settings: VaeSettings) -> Conventions:
    if misplaced := settings.model_dump(include=_SETTINGS_FOR_IMAGES, exclude_defaults=True):
        raise RecipeError(
            f"vae.{min(misplaced)} is for images, but {settings.model} encodes audio."
        )
    encoder = configured(config, _ENCODER_CONFIG)
    channels = encoder["encoder_hidden_size"] // 2
    return {
        **posterior_conventions(settings, channels, {"scaling_factor": 1.0}),
        "sampling_rate": config.get("sampling_rate", _SAMPLING_RATE),
        "audio_channels": encoder["audio_channels"],
        "downsampling": math.prod(encoder["downsampling_ratios"]),
    }
