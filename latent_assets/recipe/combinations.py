"""This module refuses a recipe whose keys do not go together, although each is valid by itself.

A message continues a sentence that starts with "the recipe".
"""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from latent_assets.recipe.messages import explain
from latent_assets.recipe.sections.models import FeatureSettings
from latent_assets.recipe.sections.partners import ControlSettings
from latent_assets.recipe.sections.sources import DatasetSettings
from latent_assets.recipe.sections.text import TextSettings

if TYPE_CHECKING:
    from latent_assets.recipe.schema import Recipe


def check_combinations(recipe: "Recipe") -> None:
    """Raise `ValueError` for the first conflict among the recipe's keys."""
    _check_columns(recipe)
    _check_partners(recipe)
    _check_medium(recipe)
    _check_lists(recipe)


def _check_columns(recipe: "Recipe") -> None:
    if recipe.preset_model and not recipe.preset:
        raise ValueError("has `preset_model`, but no `preset` whose models it could replace.")
    if not (recipe.vae or recipe.features or recipe.text or recipe.cache_format):
        raise ValueError(
            "has `vae: none`, and no `features` or `text`, so there is nothing to encode."
        )
    if recipe.cache_format and not recipe.vae:
        raise ValueError("has `vae: none`, but imports moments. Name the VAE that made them.")
    if recipe.views and (other := _first_of(recipe, "audio", "video", "cache_format")):
        raise ValueError(f"has `views` and `{other}`, but views are cut from images.")
    if recipe.views and not (recipe.vae or recipe.features):
        raise ValueError("has `views`, but neither a VAE nor `features` to encode them.")


def _check_partners(recipe: "Recipe") -> None:
    partner = _first_of(recipe, "controls", "mask")
    if partner and (other := _first_of(recipe, "views", "audio", "video", "cache_format")):
        raise ValueError(f"has `{partner}` and `{other}`, which do not work together.")
    if recipe.controls and not recipe.vae:
        raise ValueError("has `controls` and `vae: none`, but the VAE encodes the controls.")
    for control in recipe.controls:
        try:
            recipe.image_of(control)
        except ValidationError as error:
            faults = explain(error, "image.").replace("image.the recipe", "image")
            raise ValueError(f"has the control {control.name}, whose {faults}") from None
    for name in (text.name for text in recipe.text if text.sees_controls):
        if not recipe.controls:
            raise ValueError(f"has no `controls`, but the text encoder {name} must see some.")
        if recipe.image.flip:
            raise ValueError(
                f"has `flip: true`, but the text encoder {name} sees the control images, and "
                "its embeddings would not suit their mirror images. Turn `flip` off."
            )


def _check_medium(recipe: "Recipe") -> None:
    media = ["image"] if "image" in recipe.model_fields_set else []
    media += [key for key in ("audio", "video") if getattr(recipe, key)]
    if len(media) > 1:
        raise ValueError(
            f"has settings for both `{media[0]}` and `{media[1]}`, its preset's included."
        )
    if recipe.video and recipe.cache_format:
        raise ValueError("has `video` and `cache_format`, but no such cache holds clips.")
    if recipe.audio and recipe.features:
        raise ValueError("has `audio` and `features`, but the encoders take images only.")
    if recipe.views_with_buckets and recipe.cache_format:
        raise ValueError("has `crop: bucket` and `cache_format`, which is for square crops only.")
    if recipe.text and recipe.captions is False:
        raise ValueError("has `text`, but `captions: false` leaves it nothing to encode.")
    if recipe.labels is False and (
        recipe.label_map or recipe.members.label or recipe.columns.label
    ):
        raise ValueError("has `labels: false`, but also says where the labels are. Keep one.")
    if recipe.cache_format and bool(recipe.audio) != (recipe.cache_format == "audio-npy"):
        medium = "audio" if recipe.audio else "images"
        raise ValueError(f"is for {medium}, which a cache in {recipe.cache_format} does not hold.")


def _check_lists(recipe: "Recipe") -> None:
    if not recipe.source:
        raise ValueError("has an empty source. Name a folder, an archive or a pattern.")
    if isinstance(recipe.source, DatasetSettings):
        if recipe.cache_format:
            raise ValueError("has `cache_format`, which is for files, but a factory as source.")
        if inside := [f for f in recipe.source.files if Path(recipe.store).is_relative_to(f)]:
            raise ValueError(
                f"has the store inside {inside[0]}, which the source's `files` list. Every run "
                "would look like a change of the dataset. List only the dataset's files."
            )
    if recipe.devices and recipe.ray:
        raise ValueError("has both `devices` and `ray`, which uses the whole cluster. Keep one.")
    lists: dict[str, tuple[FeatureSettings | TextSettings | ControlSettings, ...]] = {
        "features": recipe.features,
        "texts": recipe.text,
        "controls": recipe.controls,
    }
    for plural, entries in lists.items():
        names = [entry.name for entry in entries]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"has two {plural} named {repeated!r}. Give each its own name.")
    models = filter(None, (recipe.vae, *recipe.features))
    for file in (file for section in models for file in section.files):
        if Path(recipe.store).is_relative_to(file):
            raise ValueError(
                f"has the store inside {file}, which a factory's `files` list. Every run would "
                "change the fingerprint. List only the model's files."
            )


def _first_of(recipe: "Recipe", *keys: str) -> str | None:
    """Return the first of these keys that the recipe has."""
    return next((key for key in keys if getattr(recipe, key)), None)
