"""This module describes the VAEs that encode clips, from their files alone and without torch.

diffusers' video VAEs are all called alike, so `video_networks.py` runs any of them. They differ in
where they keep their strides and their scaling, and `VIDEO_VAES` has a function for each.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.checkpoints import read_vector
from latent_assets.models.contract import Description, Network, Vae
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes import families
from latent_assets.recipe import VaeSettings
from latent_assets.recipe.sections.video import VideoSettings

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

Config = dict[str, Any]

HUNYUAN_1_5 = "AutoencoderKLHunyuanVideo15"

# Bump this version when a code change alters the computed values.
_CODE_VERSION = 1
_AXES = "channel", "frame", "height", "width"
_PER_CHANNEL = "latents_mean", "latents_std"
_INVERTS_SCALE = "invert_scale_latents"


class LatentSpace(NamedTuple):
    channels: int
    downsampling: int
    temporal_downsampling: int
    scaling: Config
    """The model's pipeline normalises the latents with these of the conventions' keys."""
    first_frame: str = "alone"
    """The image-to-video pipeline encodes its image "alone", or "padded" to a whole clip."""


def _wan(config: Config, files: ModelFiles) -> LatentSpace:
    patch = config.get("patch_size") or 1
    space = patch * 2 ** (len(config["dim_mult"]) - 1)
    time = 2 ** sum(config["temperal_downsample"])  # The spelling is diffusers'.
    scaling = {key: config[key] for key in _PER_CHANNEL}
    # Only the VAE of Wan 2.2's 5B model has patches.
    return LatentSpace(config["z_dim"], space, time, scaling, "alone" if patch > 1 else "padded")


def _hunyuan(config: Config, files: ModelFiles) -> LatentSpace:
    strides = config["spatial_compression_ratio"], config["temporal_compression_ratio"]
    scaling = {"scaling_factor": config["scaling_factor"]}
    return LatentSpace(config["latent_channels"], *strides, scaling)


def _cogvideox(config: Config, files: ModelFiles) -> LatentSpace:
    strides = 2 ** (len(config["block_out_channels"]) - 1), config["temporal_compression_ratio"]
    scaling = {"scaling_factor": config["scaling_factor"]}
    return LatentSpace(config["latent_channels"], *strides, scaling)


def _ltx(config: Config, files: ModelFiles) -> LatentSpace:
    space, time = config["patch_size"], config["patch_size_t"]
    scaled = config["spatio_temporal_scaling"]
    if isinstance(scaled, bool):
        scaled = [scaled] * len(config["downsample_type"])
    for kind in compress(config.get("downsample_type", repeat("conv")), scaled):
        space *= 1 if kind == "temporal" else 2
        time *= 1 if kind == "spatial" else 2
    # LTX keeps its statistics among its weights.
    scaling = {key: read_vector(files.weights, key).tolist() for key in _PER_CHANNEL}
    scaling["scaling_factor"] = config["scaling_factor"]
    return LatentSpace(config["latent_channels"], space, time, scaling)


def _mochi(config: Config, files: ModelFiles) -> LatentSpace:
    strides = math.prod(config["spatial_expansions"]), math.prod(config["temporal_expansions"])
    scaling = {key: config[key] for key in ("scaling_factor", *_PER_CHANNEL)}
    return LatentSpace(config["latent_channels"], *strides, scaling)


VIDEO_VAES: dict[str, Callable[[Config, ModelFiles], LatentSpace]] = {
    families.WAN: _wan,
    "AutoencoderKLHunyuanVideo": _hunyuan,
    HUNYUAN_1_5: _hunyuan,
    "AutoencoderKLLTXVideo": _ltx,
    "AutoencoderKLLTX2Video": _ltx,
    "AutoencoderKLCogVideoX": _cogvideox,
    "AutoencoderKLMochi": _mochi,
}


class VideoVae:
    """A video VAE turns clips (B, 3, F, H, W) into moments (B, 2C, f, h, w)."""

    def __init__(self, files: ModelFiles, settings: VaeSettings, video: VideoSettings) -> None:
        self._files, self._settings, config = files, settings, files.config
        families.require_full_attention(settings)
        try:
            space = VIDEO_VAES[config["_class_name"]](config, files)
        except KeyError as key:
            raise ModelError(f"the config of {files.name} lacks {key}. Fetch it again.") from None
        self._first_frame = space.first_frame
        conventions: Conventions = {
            **families.posterior_conventions(settings, space.channels, space.scaling),
            "revision": files.commit,
            "pixel_range": list(map(int, settings.pixel_range)),
            "downsampling": space.downsampling,
            "temporal_downsampling": space.temporal_downsampling,
        }
        identity = {
            "class": config["_class_name"],
            "config": families.architecture_in(config, without=[_INVERTS_SCALE]),
            "weights": files.digest(),
            "pixel_range": conventions["pixel_range"],
            "code_version": _CODE_VERSION,
        }
        if settings.cast_pixels_first:
            identity["cast_pixels_first"] = True
        if settings.tiling:
            identity["tiling"] = conventions["tiling"] = True
        self.description = describe_clips(identity, conventions, video)

    @property
    def first_frame_description(self) -> Description:
        """Describe the moments on which the model's image-to-video pipeline is conditioned."""
        described = describe_first_frames(self.description, self._first_frame)
        scale = described.conventions["scaling_factor"]
        if scale and self._files.config.get(_INVERTS_SCALE):
            # CogVideoX 1.5 divides its image's latents by the factor that multiplies its clips'.
            described.conventions["scaling_factor"] = 1 / scale
        return described

    def load(self) -> Network:
        from latent_assets.models.vaes.video_networks import load_encoder

        return load_encoder(self._files, self._settings, self.description.conventions)

    def load_decoder(self) -> "Decoder":
        from latent_assets.models.vaes.video_networks import load_decoder

        return load_decoder(self._files, self._settings, self.description.conventions)


class FrameByFrameVae:
    """This model encodes each frame with an image VAE, so that the demo VAE can encode clips."""

    def __init__(self, image_vae: Vae, video: VideoSettings) -> None:
        self._image_vae = image_vae
        conventions = image_vae.description.conventions | {"temporal_downsampling": 1}
        self.description = describe_clips(image_vae.description.settings, conventions, video)
        self.first_frame_description = describe_first_frames(self.description, "alone")

    def load(self) -> Network:
        from latent_assets.models.vaes.video_networks import FrameByFrame

        network = self._image_vae.load()
        return Network(network.prepare, FrameByFrame(network.body), compiled_part="of_images")

    def load_decoder(self) -> "Decoder":
        from latent_assets.models.vaes.video_networks import FrameByFrame

        decoder = self._image_vae.load_decoder()
        return replace(decoder, module=FrameByFrame(decoder.module))


def describe_clips(
    identity: dict[str, Any], conventions: Conventions, video: VideoSettings
) -> Description:
    """Describe the moments, whose shape is that of the longest square clip.

    Raises:
        RecipeError: The VAE would cut or refuse one of the recipe's lengths.
    """
    time, side = conventions["temporal_downsampling"], video.size // conventions["downsampling"]
    for frames in video.frames:
        if spare := (frames - 1) % time:
            raise RecipeError(
                f"video.frames has {frames}, but this VAE takes one frame plus a multiple of "
                f"{time}. Use {frames - spare} or {frames - spare + time}."
            )
    shape = 2 * conventions["latent_channels"], 1 + (max(video.frames) - 1) // time, side, side
    return Description(identity, conventions, _AXES, shape, is_posterior=True)


def describe_first_frames(of_clips: Description, encoded: str) -> Description:
    assert of_clips.shape
    channels, frames, *sides = of_clips.shape
    return replace(
        of_clips,
        settings=of_clips.settings | {"first_frame": encoded},
        conventions=of_clips.conventions | {"first_frame": encoded},
        shape=(channels, frames if encoded == "padded" else 1, *sides),
    )
