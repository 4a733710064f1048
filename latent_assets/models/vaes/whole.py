"""Autoencoders that diffusers builds whole from their config, described from their files alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Network
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes.scaling import (
    SCALING_KEYS,
    describe_image_vae,
    posterior_conventions,
)
from latent_assets.recipe import VaeSettings

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1

_Describe = Callable[[dict[str, Any], VaeSettings], Conventions]


class WholeVae:
    def __init__(
        self,
        describe: _Describe,
        files: ModelFiles,
        config: dict[str, Any],
        settings: VaeSettings,
        image_size: int,
    ) -> None:
        if settings.attention != "full":
            raise RecipeError(f"vae.attention is for KL autoencoders, which {files.name} is not.")
        self._files = files
        self._settings = settings
        try:
            described = describe(config, settings)
        except KeyError as key:
            raise ModelError(f"the config of {files.name} lacks {key}. Fetch it again.") from None
        described |= {"revision": files.commit, "attention": "full"}
        identity = {
            "class": config["_class_name"],
            "config": {k: v for k, v in config.items() if k not in SCALING_KEYS and k[:1] != "_"},
            "weights": files.digest(),
            "code_version": _CODE_VERSION,
        }
        self.description = describe_image_vae(identity, described, settings, image_size)

    def load(self) -> Network:
        from latent_assets.models.vaes.whole_network import load_encoder

        return load_encoder(self._files, self._settings, self.description)

    def load_decoder(self) -> "Decoder":
        from latent_assets.models.vaes.whole_network import load_decoder

        return load_decoder(self._files, self._settings, self.description)


def describe_video(config: dict[str, Any], settings: VaeSettings) -> Conventions:
    """Wan's and Qwen-Image's, to which a still is a film of one frame."""
    patch = config.get("patch_size") or 1
    _require_rgb(config.get("in_channels", config.get("input_channels", 3)) / patch**2, settings)
    scaling = {"scaling_factor": 1.0} | {
        key: config[key] for key in ("latents_mean", "latents_std")
    }
    return {
        **posterior_conventions(settings, config["z_dim"], scaling),
        "downsampling": patch * 2 ** (len(config["dim_mult"]) - 1),
        "single_frame": True,
    }


def describe_dc(config: dict[str, Any], settings: VaeSettings) -> Conventions:
    _require_rgb(config["in_channels"], settings)
    scaling = {"scaling_factor": config.get("scaling_factor", 1.0)}
    return {
        **posterior_conventions(settings, config["latent_channels"], scaling),
        "downsampling": 2 ** (len(config["encoder_block_out_channels"]) - 1),
        "deterministic": True,
    }


def _require_rgb(channels: float, settings: VaeSettings) -> None:
    if channels != 3:
        raise ModelError(f"{settings.model} takes {channels:g} channels, but images are RGB.")
