"""The columns that a recipe asks for, each with its model and its fingerprint."""

from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

from latent_assets.conventions import Conventions
from latent_assets.hashing import digest_json
from latent_assets.models import (
    Description,
    Model,
    TextEncoder,
    declared_vae,
    find_feature_model,
    find_vae,
    moments_shape,
)
from latent_assets.pipeline.intake import buckets_of
from latent_assets.recipe import BUCKET_KEYS, Precision, Recipe, StoredType, TextSettings
from latent_assets.store import Column

Stage = Literal["vae_moments", "encoder_features", "text_embeddings"]
STAGES: tuple[Stage, ...] = get_args(Stage)

# Raise one of these when a change to decoding, cropping or resampling changes the values.
_PIXEL_CODE_VERSION = 1
_AUDIO_CODE_VERSION = 1
_IMPORT_CODE_VERSION = 1


@dataclass(frozen=True, eq=False)
class Output:
    """A column, and how to compute it."""

    column: Column
    stage: Stage
    model: Model | None
    """None if the source holds the values already."""
    description: Description
    storage: StoredType
    mirrored: bool
    precision: Precision
    """The precision in which the column's new rows are to be computed."""


def stages_shown(recipe: Recipe) -> tuple[Stage, ...]:
    """Those that a report counts."""
    return STAGES if recipe.text else STAGES[:-1]


def resolve_outputs(recipe: Recipe) -> list[Output]:
    """Finds and hashes the weights, downloading what is not cached. It loads no model."""
    image_size = None if recipe.audio else recipe.image.size
    vae = None if recipe.cache_format else find_vae(recipe.vae, image_size, recipe.image.step)
    outputs = _orientations(recipe, "vae_moments", vae, recipe.storage, "moments{}", "latents")
    for feature in recipe.features:
        outputs += _orientations(
            recipe,
            "encoder_features",
            find_feature_model(feature, recipe.image.size),
            feature.storage or recipe.storage,
            name_pattern=f"features{{}}/{feature.name}",
            statistics=f"features/{feature.name}",
        )
    return outputs + [output for text in recipe.text for output in _of_text(recipe, text)]


def _of_text(recipe: Recipe, text: TextSettings) -> list[Output]:
    model = TextEncoder(text, recipe.strict)
    parts = {"text": model.description}
    if model.pooled_description:
        parts["text_pooled"] = model.pooled_description
    outputs = []
    for kind, described in parts.items():
        name = f"{kind}/{text.name}"
        settings = {
            "storage": recipe.storage,
            "model": described.settings,
            "precision": recipe.precision,
        }
        column = _column(name, settings, described.conventions, described, statistics=name)
        outputs.append(
            Output(
                column, "text_embeddings", model, described, recipe.storage, False, recipe.precision
            )
        )
    return outputs


def _column(
    name: str,
    settings: dict[str, Any],
    conventions: Conventions,
    described: Description,
    statistics: str,
) -> Column:
    return Column(
        name=name,
        fingerprint=digest_json(settings),
        settings=settings,
        conventions=conventions,
        dtype=settings["storage"],
        dimensions=list(described.dimensions),
        sequence_axis=described.sequence_axis,
        statistics=statistics,
    )


def _orientations(
    recipe: Recipe,
    stage: Stage,
    model: Model | None,
    storage: StoredType,
    name_pattern: str,
    statistics: str,
) -> list[Output]:
    described = model.description if model else _describe_cache(recipe)
    if described.conventions.get("discrete"):
        storage = cast(StoredType, "int32")
    outputs = []
    for mirrored in (False, True) if recipe.image.flip else (False,):
        # `flip` itself is left out, so that turning it on keeps the plain columns.
        image = {**recipe.image.model_dump(exclude={"flip", *BUCKET_KEYS}), "mirrored": mirrored}
        if buckets := buckets_of(recipe.image, described.conventions):
            image |= recipe.image.model_dump(include=BUCKET_KEYS) | {"step": buckets.step}
        settings: dict[str, Any] = {"storage": storage}
        if model is None:
            settings["imported"] = {**described.settings, "mirrored": mirrored}
        else:
            settings |= {"model": described.settings, "precision": recipe.precision}
            if recipe.audio:
                settings["audio"] = {"code_version": _AUDIO_CODE_VERSION}
            else:
                settings["image"] = {**image, "code_version": _PIXEL_CODE_VERSION}
        conventions = cast(Conventions, {} if recipe.audio else image) | described.conventions
        name = name_pattern.format("_flip" if mirrored else "")
        column = _column(name, settings, conventions, described, statistics)
        outputs.append(Output(column, stage, model, described, storage, mirrored, recipe.precision))
    return outputs


def _describe_cache(recipe: Recipe) -> Description:
    """What the user declares changes no value, so it is all among the conventions."""
    declared = declared_vae(recipe.vae, is_audio=bool(recipe.audio))
    return Description(
        settings={"format": recipe.cache_format, "code_version": _IMPORT_CODE_VERSION},
        conventions={**declared, "imported": str(recipe.cache_format)},
        dimensions=("channel", "time") if recipe.audio else ("channel", "height", "width"),
        shape=moments_shape(declared, None if recipe.audio else recipe.image.size),
        is_posterior=True,
    )
