"""This module checks a store against a format's needs, and words the recipe lines that would fit.

Each check yields an `UnmetNeed` for what is wrong. Formats share the checks that are defined here.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from latent_assets.conventions import Conventions
from latent_assets.errors import ExportError, Lines, RecipeError
from latent_assets.formats.contract import Format, Medium, UnmetNeed
from latent_assets.recipe import ImageSettings, VaeSettings, preset_settings
from latent_assets.recipe.sections.images import keys_of_other_crops
from latent_assets.recipe.sections.video import VideoSettings
from latent_assets.store import Store


def refuse_unfit(store: Store, name: str, format: Format, views: Mapping[str, Any]) -> None:
    """Raise an error that gives every reason why the format cannot take the store.

    `views` is that section of the whole store's recipe, since `store` may show only one view.
    """
    medium, preset = medium_of(store), preset_settings(format.presets[0])
    unmet = [*_needs_moments(store, preset["vae"])]
    if medium not in format.media:
        problem = f"{store.path} holds {medium}, but the format {name} does not."
        if unmet:
            raise ExportError(f"{problem} {unmet[0].reason}")
        if medium == "video":
            problem += " Use `--format musubi`, or `LatentLoader`."
        raise RecipeError(problem)
    has_buckets = medium != "audio" and cropping_of(store).has_buckets
    has_stray_buckets = has_buckets and "buckets" not in format.holds
    if has_stray_buckets:
        reason = f"{store.title} has buckets, but the trainer of {name} takes squares."
        unmet.append(UnmetNeed(reason, {"image": {"crop": preset["image"]["crop"]}}))
    unmet += format.unmet_needs(store)
    if unmet:
        message = Lines(
            f"{store.title} does not fit the format {name}.",
            *(need.reason for need in unmet),
            "Put these lines in the recipe, each in the place of its key, and run it again:",
            *_recipe_lines(store, unmet, views),
        )
        raise RecipeError(message) if has_stray_buckets else ExportError(message)


def medium_of(store: Store) -> Medium:
    if store.snapshot.recipe.get("audio") is not None:
        return "audio"
    return "video" if store.snapshot.recipe.get("video") else "images"


def vae_conventions(store: Store) -> Conventions:
    return store.moments_column.conventions if store.has_moments else {}


def cropping_of(store: Store) -> ImageSettings:
    """Return the recorded section that says how pictures are cropped: `video` or `image`."""
    if video := store.snapshot.recipe.get("video"):
        return VideoSettings.model_validate(video)
    return ImageSettings.model_validate(store.snapshot.recipe["image"])


def needs_mirror_images(store: Store) -> Iterator[UnmetNeed]:
    if not cropping_of(store).flip:
        section = f"views.{store.view_name}" if store.view_name else "image"
        reason = f"The trainer needs the mirrored moments too, which `{section}.flip: true` stores."
        yield UnmetNeed(reason, {"image": {"flip": True}})


def needs_vae(store: Store, fits: bool, wanted: str, preset: str) -> Iterator[UnmetNeed]:
    """Ask for the preset's VAE unless the store's VAE `fits`. `wanted` describes one that would."""
    if not fits:
        found = vae_conventions(store).get("model", "none")
        reason = f"The trainer needs {wanted}, but the store's VAE is {found}."
        yield UnmetNeed(reason, {"vae": preset_settings(preset)["vae"]})


def _needs_moments(store: Store, usual_vae: Mapping[str, Any]) -> Iterator[UnmetNeed]:
    if not store.has_moments:
        reason = (
            "The store was made with `vae: none`, but the format holds latents. "
            "Name a VAE in the recipe, and the next run encodes only the moments."
        )
        yield UnmetNeed(reason, {"vae": usual_vae})
    elif store.moments_column.is_discrete:
        reason = (
            "The store holds a tokenizer's integer codes, but the format needs a VAE's mean and "
            "variance. `LatentDataset` and `Store.read` can read the codes."
        )
        yield UnmetNeed(reason, {"vae": usual_vae})


def _recipe_lines(store: Store, unmet: Iterable[UnmetNeed], views: Mapping[str, Any]) -> list[str]:
    """Return YAML whose keys can replace the recipe's, without losing the user's other choices."""
    settings: dict[str, Any] = {}
    for need in unmet:
        cropping = settings.get("image", {}) | need.settings.get("image", {})
        settings |= need.settings
        if cropping:
            settings["image"] = cropping
    own_preset = store.snapshot.recipe.get("preset")
    inherited = preset_settings(own_preset) if own_preset else {}
    if "vae" in settings and isinstance(inherited.get("vae"), dict):
        # The keys of the recipe's preset would otherwise apply to the new model.
        defaults = VaeSettings().model_dump(mode="json", include=set(inherited["vae"]))
        settings["vae"] = defaults | settings["vae"]
    if changes := settings.pop("image", None):
        wanted = _changed_cropping(store, changes)
        if store.view_name:
            settings["views"] = {**views, store.view_name: wanted}
        else:
            key = "video" if medium_of(store) == "video" else "image"
            defaults = type(cropping_of(store))().model_dump(mode="json")
            below = defaults | inherited.get(key, {})
            # A key of the preset's crop is set back to its default if the new crop does not use it.
            wanted = dict.fromkeys(below) | defaults | wanted
            settings[key] = {k: v for k, v in wanted.items() if k in changes or v != below.get(k)}

    def flow(value: Any) -> str:
        options: dict[str, Any] = {"sort_keys": False, "width": math.inf, "allow_unicode": True}
        return str(yaml.safe_dump(value, default_flow_style=True, **options)).strip()

    lines = []
    for key, value in settings.items():
        if isinstance(value, list):
            lines += [f"{key}:", *(f"  - {flow(entry)}" for entry in value)]
        else:
            lines.append(f"{key}: {flow(value)}")
    return lines


def _changed_cropping(store: Store, changes: Mapping[str, Any]) -> dict[str, Any]:
    wanted = cropping_of(store).model_dump(mode="json") | dict(changes)
    unused = keys_of_other_crops(wanted["crop"])
    return {key: value for key, value in wanted.items() if key not in unused}
