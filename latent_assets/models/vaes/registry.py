"""This module lists the classes of VAE that work, and finds the VAE that a recipe names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Vae
from latent_assets.models.factories.model import FactoryVae, FactoryVideoVae
from latent_assets.models.repository import ModelFiles, find_files, usual_weight_names
from latent_assets.models.vaes import families
from latent_assets.models.vaes.families import DEMO_VAE, KL, OOBLECK, DiffusersVae
from latent_assets.models.vaes.single_file import infer_config
from latent_assets.models.vaes.video import VIDEO_VAES, FrameByFrameVae, VideoVae
from latent_assets.models.vaes.wan_file import wan_config
from latent_assets.recipe import VaeSettings
from latent_assets.recipe.sections.video import VideoSettings

IMAGE_VAES: dict[str, type[DiffusersVae]] = {
    KL: families.KlVae,
    families.FLUX_2: families.Flux2Vae,
    "AutoencoderKLQwenImage": families.WanOrDcVae,
    families.WAN: families.WanOrDcVae,
    families.DC: families.WanOrDcVae,
}
_VAES = IMAGE_VAES | {OOBLECK: families.OobleckVae}

# These partial configs of well-known models describe an imported cache without a download.
_SD = {"_class_name": KL, "down_block_types": ["DownEncoderBlock2D"] * 4}
_SDXL = _SD | {"scaling_factor": families.SDXL_SCALE}
_KL_16 = _SD | {"down_block_types": ["DownEncoderBlock2D"] * 5, "latent_channels": 16}
_PUBLISHED_CONFIGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["sd-vae-ft-mse", "sd-vae-ft-ema"], _SD),
    **dict.fromkeys(["sdxl-vae", "sdxl-vae-fp16-fix"], _SDXL),
    **dict.fromkeys(["stable-diffusion-xl-base-0.9", "stable-diffusion-xl-base-1.0"], _SDXL),
    "kl16.ckpt": _KL_16 | {"scaling_factor": families.MAR_SCALE},
    "stable-audio-open-1.0": {"_class_name": OOBLECK},
}
_DEMO_FOLDER = Path(__file__).parent / "tiny"
# A pipeline's repository has no config of its own, and keeps its VAE in the folder `vae`.
_USUAL_SUBFOLDERS = ("", "vae")


def find_vae(
    settings: VaeSettings,
    image_size: int | None,
    bucket_step: int | None = None,
    strict: bool = False,
) -> Vae:
    """Describe the recipe's VAE. `image_size` is None for audio. `bucket_step` is `image.step`."""
    if settings.tiling:
        raise RecipeError("vae.tiling is only for a recipe with `video`. Leave it out.")
    if settings.factory:
        return FactoryVae(settings, image_size, strict)
    files, config = _files_and_config(settings, bucket_step or image_size)
    family = _family_of(config, settings.model, is_audio=image_size is None)
    return family(files, config, settings, image_size)


def find_video_vae(
    settings: VaeSettings, video: VideoSettings, strict: bool = False
) -> VideoVae | FrameByFrameVae | FactoryVideoVae:
    """Describe the VAE of a recipe for video, and check that it takes the recipe's clips whole."""
    if settings.factory:
        return FactoryVideoVae(settings, video, strict)
    # The default is refused before it is downloaded, as a failed download would hide the mistake.
    if settings.model == VaeSettings().model:
        raise _not_for_video(settings.model, KL)
    files, config = _files_and_config(settings, step=video.step or video.size)
    if config.get("_class_name") in VIDEO_VAES:
        return VideoVae(files, settings, video)
    if settings.model != DEMO_VAE:
        raise _not_for_video(settings.model, config.get("_class_name"))
    if settings.tiling:
        raise RecipeError(f"vae.tiling is set, but {DEMO_VAE} has no tiles. Leave it out.")
    return FrameByFrameVae(families.KlVae(files, config, settings, video.size), video)


def _not_for_video(name: str, found: object) -> RecipeError:
    return RecipeError(
        f"the recipe is for video, but its VAE, {name}, is of the class {found}. Use "
        f"`preset: wan`, or set vae.model to {DEMO_VAE} for a trial, or to a model of one of these "
        f"classes: {', '.join(VIDEO_VAES)}."
    )


def declared_vae(settings: VaeSettings, is_audio: bool) -> Conventions:
    """Return the conventions of the VAE that is said to have made an imported cache."""
    if settings.factory:
        raise RecipeError(
            f"the source holds finished moments, which {settings.factory} has not made. "
            "Name a folder of images as the source, or the model that made them as vae.model."
        )
    path = Path(settings.model)
    is_local = path.is_absolute() and path.exists()
    published = None if is_local else _PUBLISHED_CONFIGS.get(path.name)
    config = published or _files_and_config(settings, step=None)[1]
    family = _family_of(config, settings.model, is_audio)
    if config["_class_name"] not in (KL, OOBLECK):
        raise RecipeError(f"no cache that can be imported is made with {settings.model}'s class.")
    return family.conventions(config, settings)


def _files_and_config(settings: VaeSettings, step: int | None) -> tuple[ModelFiles, dict[str, Any]]:
    location = settings.model
    if location == DEMO_VAE:
        location = str(_DEMO_FOLDER)
    elif location.startswith("builtin:"):
        raise RecipeError(f"vae.model is {location!r}, but the only built-in model is {DEMO_VAE}.")
    stem = "diffusion_pytorch_model"
    weight_names = usual_weight_names(f"{stem}.safetensors", f"{stem}.bin", settings.variant)
    subfolders = _USUAL_SUBFOLDERS if settings.subfolder is None else [settings.subfolder]
    files = find_files(location, weight_names, subfolders, settings.revision)
    if not files.config and (of_wan := wan_config(files)):
        files = replace(files, config=of_wan)
    return files, files.config or infer_config(files, settings, step)


def _family_of(config: dict[str, Any], name: str, is_audio: bool) -> type[DiffusersVae]:
    found = str(config.get("_class_name"))
    if found in VIDEO_VAES and found not in _VAES:
        section = "audio" if is_audio else "image"
        raise RecipeError(
            f"{name} encodes video. Put `video` in the place of `{section}`. "
            "Under `video`, an image is a clip of one frame."
        )
    if found not in _VAES:
        raise ModelError(
            f"the config of {name} names the class {found}. Those that work are {', '.join(_VAES)}."
        )
    if found == OOBLECK and not is_audio:
        raise RecipeError(f"{name} encodes audio. Put `audio: {{}}` in the place of `image`.")
    if found != OOBLECK and is_audio:
        raise RecipeError(f"the recipe is for audio, but {name} encodes images. Set vae.model.")
    return _VAES[found]
