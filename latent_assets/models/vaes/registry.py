"""Finds the VAE that a recipe names."""

from pathlib import Path
from typing import Any

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Vae
from latent_assets.models.factories.model import FactoryVae
from latent_assets.models.repository import ModelFiles, find_files, usual_weight_names
from latent_assets.models.vaes import kl, oobleck
from latent_assets.models.vaes.published import PUBLISHED_CONFIGS
from latent_assets.models.vaes.single_file import infer_config
from latent_assets.models.vaes.table import IMAGE_VAES
from latent_assets.recipe import VaeSettings

_DEMO_FOLDER = Path(__file__).parent / "tiny"
# A pipeline's repository has no config of its own, and keeps its VAE in this folder.
_USUAL_SUBFOLDERS = ("", "vae")


def find_vae(settings: VaeSettings, image_size: int | None, bucket_step: int | None = None) -> Vae:
    """`image_size` is None for audio. `bucket_step` is the recipe's `image.step`."""
    if settings.factory:
        return FactoryVae(settings, image_size)
    files = _find_files(settings)
    config = _config(files, settings, bucket_step or image_size)
    _check_class(config, settings.model, is_audio=image_size is None)
    if image_size is None:
        return oobleck.OobleckVae(files, settings)
    return IMAGE_VAES[config["_class_name"]](files, config, settings, image_size)


def declared_vae(settings: VaeSettings, is_audio: bool) -> Conventions:
    """The conventions of the VAE that is said to have made a cache.

    A well-known model needs no download for that.
    """
    if settings.factory:
        raise RecipeError(
            f"the source holds finished moments, which {settings.factory} has not made. "
            "Name a folder of images as the source, or the model that made them as vae.model."
        )
    path = Path(settings.model)
    is_at_hand = path.is_absolute() and path.exists()
    published = None if is_at_hand else PUBLISHED_CONFIGS.get(path.name)
    config = published or _config(_find_files(settings), settings, step=None)
    _check_class(config, settings.model, is_audio)
    if config["_class_name"] not in (kl.CLASS, oobleck.CLASS):
        raise RecipeError(f"no cache that can be imported is made with {settings.model}'s class.")
    describe = oobleck.conventions if is_audio else kl.conventions
    return describe(config, settings)


def _config(files: ModelFiles, settings: VaeSettings, step: int | None) -> dict[str, Any]:
    return files.config or infer_config(files, settings, step)


def _find_files(settings: VaeSettings) -> ModelFiles:
    location = settings.model
    if location == kl.DEMO_VAE:
        location = str(_DEMO_FOLDER)
    elif location.startswith("builtin:"):
        raise RecipeError(
            f"vae.model is {location!r}, but the only built-in model is {kl.DEMO_VAE}."
        )
    stem = "diffusion_pytorch_model"
    weight_names = usual_weight_names(f"{stem}.safetensors", f"{stem}.bin", settings.variant)
    subfolders = _USUAL_SUBFOLDERS if settings.subfolder is None else [settings.subfolder]
    return find_files(location, weight_names, subfolders, settings.revision)


def _check_class(config: dict[str, Any], name: str, is_audio: bool) -> None:
    found = config.get("_class_name")
    if found not in (known := [*IMAGE_VAES, oobleck.CLASS]):
        raise ModelError(
            f"the config of {name} names the class {found}. Those that work are {', '.join(known)}."
        )
    if found == oobleck.CLASS and not is_audio:
        raise RecipeError(f"{name} encodes audio. Put `audio: {{}}` in the place of `image`.")
    if found != oobleck.CLASS and is_audio:
        raise RecipeError(f"the recipe is for audio, but {name} encodes images. Set vae.model.")
