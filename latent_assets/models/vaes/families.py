"""This module describes each class of diffusers VAE from its files alone, without torch.

diffusers' classes share no input, output or scaling, so each family has a subclass here, and a pair
of loaders in `networks.py`. `registry.py` lists them under diffusers' names.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError, get_logger
from latent_assets.models.checkpoints import read_vector, tensor_shapes
from latent_assets.models.contract import Description, Network, moments_shape, require_multiple
from latent_assets.models.repository import ModelFiles, configured
from latent_assets.models.vaes.kl_keys import KL_KEYS
from latent_assets.recipe import VaeSettings

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

logger = get_logger(__name__)

KL, FLUX_2 = "AutoencoderKL", "AutoencoderKLFlux2"
DC, WAN, OOBLECK = "AutoencoderDC", "AutoencoderKLWan", "AutoencoderOobleck"
DEMO_VAE = "builtin:tiny"
SD_SCALE, SDXL_SCALE, MAR_SCALE = 0.18215, 0.13025, 0.2325
FOLD = 2
BATCH_NORM = "bn.running_mean", "bn.running_var"
_NO_SHIFT = {"shift_factor": None, "latents_mean": None, "latents_std": None}
SCALING_KEYS = {"scaling_factor", *_NO_SHIFT}

# These config keys define an encoder's architecture. The values are diffusers' defaults.
_KL_CONFIG = {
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
_OOBLECK_CONFIG = {
    "encoder_hidden_size": 128,
    "audio_channels": 2,
    "downsampling_ratios": [2, 4, 4, 8, 8],
    "channel_multiples": [1, 2, 4, 8, 16],
}


class DiffusersVae(ABC):
    """A VAE is made from its files and its config. `image_size` is None for audio."""

    family: ClassVar[str]
    code_version: ClassVar[int] = 1
    """A subclass bumps this version when a code change alters its computed values."""

    def __init__(
        self,
        files: ModelFiles,
        config: dict[str, Any],
        settings: VaeSettings,
        image_size: int | None,
    ) -> None:
        self._files, self._settings = files, settings
        try:
            conventions = self.conventions(config, settings) | {"revision": files.commit}
        except KeyError as key:
            raise ModelError(f"the config of {files.name} lacks {key}. Fetch it again.") from None
        identity = self._identity(config, conventions)
        identity |= {"weights": files.digest(), "code_version": self.code_version}
        if image_size:
            step = conventions["downsampling"]
            require_multiple(image_size, step, f"this VAE downsamples by {step}")
            identity["pixel_range"] = conventions["pixel_range"]
        if settings.cast_pixels_first:
            identity["cast_pixels_first"] = True
        axes = ("channel", "height", "width") if image_size else ("channel", "time")
        shape = moments_shape(conventions, image_size)
        self.description = Description(identity, conventions, axes, shape, is_posterior=True)

    @classmethod
    @abstractmethod
    def conventions(cls, config: dict[str, Any], settings: VaeSettings) -> Conventions:
        """Describe the moments, and raise an error if the recipe does not suit this VAE."""

    @abstractmethod
    def _identity(self, config: dict[str, Any], conventions: Conventions) -> dict[str, Any]:
        """Return the fingerprint's inputs other than the weights. `config` builds the network."""

    def load(self) -> Network:
        from latent_assets.models.vaes.networks import LOADERS

        if self._settings.model == DEMO_VAE:
            logger.warning("%s is a demo model. Do not train on its latents in earnest.", DEMO_VAE)
        load_encoder, _ = LOADERS[self.family]
        return load_encoder(self._files, self.description.settings["config"], self._settings)

    def load_decoder(self) -> "Decoder":
        from latent_assets.models.vaes.networks import LOADERS

        _, load_decoder = LOADERS[self.family]
        return load_decoder(self._files, self.description.settings["config"], self._settings)


class KlVae(DiffusersVae):
    family = "kl"

    @classmethod
    def conventions(cls, config: dict[str, Any], settings: VaeSettings) -> Conventions:
        encoder = configured(config, _KL_CONFIG)
        scaling = configured(config, {"scaling_factor": SD_SCALE} | _NO_SHIFT)
        return {
            **_pixel_conventions(settings, encoder["in_channels"]),
            **posterior_conventions(settings, encoder["latent_channels"], scaling),
            "demo_model": settings.model == DEMO_VAE,
            "downsampling": 2 ** (len(encoder["down_block_types"]) - 1),
        }

    def _identity(self, config: dict[str, Any], conventions: Conventions) -> dict[str, Any]:
        encoder = configured(config, _KL_CONFIG)
        return {"class": KL, "config": encoder, "attention": conventions["attention"]}


class Flux2Vae(KlVae):
    """FLUX.2 folds 2x2 patches of KL latents into channels, and then applies a batch norm."""

    def __init__(
        self, files: ModelFiles, config: dict[str, Any], settings: VaeSettings, image_size: int
    ) -> None:
        if given := scaling_in(settings):
            raise RecipeError(
                f"vae.{min(given)} is set, but {settings.model} keeps its scaling in its weights. "
                "Leave it out; `normalize` has other choices."
            )
        super().__init__(files, config, settings, image_size)
        conventions = self.description.conventions
        step = FOLD * conventions["downsampling"]
        require_multiple(image_size, step, f"this VAE's latents are folded from patches of {step}")
        prefix = KL_KEYS.prefix_in(tensor_shapes(files.weights[0]))
        mean, variance = (read_vector(files.weights, prefix + name) for name in BATCH_NORM)
        if not len(mean) == len(variance) == FOLD**2 * conventions["latent_channels"]:
            raise ModelError(f"the batch norm of {settings.model} is not one of 2x2 patches.")
        std = np.sqrt(variance + config.get("batch_norm_eps", 1e-4))
        conventions.update({"latents_mean": mean.tolist(), "latents_std": std.tolist()})
        conventions.update({"fold": FOLD, "scaling_factor": 1.0})


class WanOrDcVae(DiffusersVae):
    """This family has Sana's DC-AE, and video VAEs that take an image as a clip of one frame."""

    family = "wan or dc"

    @classmethod
    def conventions(cls, config: dict[str, Any], settings: VaeSettings) -> Conventions:
        require_full_attention(settings)
        if config["_class_name"] == DC:
            scaling = configured(config, {"scaling_factor": 1.0})
            return {
                **_pixel_conventions(settings, config["in_channels"]),
                **posterior_conventions(settings, config["latent_channels"], scaling),
                "downsampling": 2 ** (len(config["encoder_block_out_channels"]) - 1),
                "deterministic": True,
            }
        patch = config.get("patch_size") or 1
        channels = config.get("in_channels", config.get("input_channels", 3)) / patch**2
        scaling = {key: config[key] for key in ("latents_mean", "latents_std")}
        return {
            **_pixel_conventions(settings, channels),
            **posterior_conventions(settings, config["z_dim"], scaling),
            "downsampling": patch * 2 ** (len(config["dim_mult"]) - 1),
            "single_frame": True,
        }

    def _identity(self, config: dict[str, Any], conventions: Conventions) -> dict[str, Any]:
        return {"class": config["_class_name"], "config": architecture_in(config)}


class OobleckVae(DiffusersVae):
    """This family encodes audio. Stable Audio's VAE belongs to it."""

    family = "oobleck"

    @classmethod
    def conventions(cls, config: dict[str, Any], settings: VaeSettings) -> Conventions:
        for_images = {"attention", "pixel_range", "cast_pixels_first"}
        if given := settings.model_dump(include=for_images, exclude_defaults=True):
            raise RecipeError(
                f"vae.{min(given)} is for images, but {settings.model} encodes audio."
            )
        encoder = configured(config, _OOBLECK_CONFIG)
        return {
            **posterior_conventions(settings, encoder["encoder_hidden_size"] // 2, {}),
            "sampling_rate": config.get("sampling_rate", 44100),
            "audio_channels": encoder["audio_channels"],
            "downsampling": math.prod(encoder["downsampling_ratios"]),
        }

    def _identity(self, config: dict[str, Any], conventions: Conventions) -> dict[str, Any]:
        encoder = configured(config, _OOBLECK_CONFIG)
        return {"class": OOBLECK, "config": encoder, "sampling_rate": conventions["sampling_rate"]}


def require_full_attention(settings: VaeSettings) -> None:
    if settings.attention != "full":
        raise RecipeError(f"vae.attention is for KL autoencoders, which {settings.model} is not.")


def architecture_in(config: dict[str, Any], without: Collection[str] = ()) -> dict[str, Any]:
    """Return a config without its scaling and its bookkeeping, which change no stored value."""
    unused = {*SCALING_KEYS, *without}
    return {key: value for key, value in config.items() if key not in unused and key[:1] != "_"}


def scaling_in(settings: VaeSettings) -> dict[str, Any]:
    """Return the scaling keys that the recipe sets."""
    return settings.model_dump(mode="json", include=SCALING_KEYS, exclude_none=True)


def posterior_conventions(settings: VaeSettings, channels: int, own: dict[str, Any]) -> Conventions:
    """Describe the moments. `own` is the model's scaling, which the recipe's overrides."""
    given = scaling_in(settings)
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
        **cast(Conventions, {"scaling_factor": 1.0} | _NO_SHIFT | own | given),
    }


def _pixel_conventions(settings: VaeSettings, channels: float) -> Conventions:
    if channels != 3:
        raise ModelError(f"{settings.model} takes {channels:g} channels, but images are RGB.")
    return {"attention": settings.attention, "pixel_range": list(map(int, settings.pixel_range))}
