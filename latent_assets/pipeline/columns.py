"""The columns that a recipe asks for, each with its model and its fingerprint."""

from dataclasses import dataclass
from typing import Literal, get_args

from latent_assets.hashing import digest_json
from latent_assets.models import KlVae, Model, find_feature_model
from latent_assets.recipe import Recipe, StoredType
from latent_assets.store import Column

Stage = Literal["vae_moments", "encoder_features"]
STAGES: tuple[Stage, ...] = get_args(Stage)

# Raise this when a change to decoding or cropping changes the pixels.
_PIXEL_CODE_VERSION = 1


@dataclass(frozen=True, eq=False)
class Output:
    """A column, and how to compute it."""

    column: Column
    stage: Stage
    model: Model
    storage: StoredType
    mirrored: bool


def resolve_outputs(recipe: Recipe) -> list[Output]:
    """Finds and hashes the weights, downloading what is not cached. It loads no model."""
    vae = KlVae(recipe.vae, recipe.image.size)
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
    return outputs


def _orientations(
    recipe: Recipe,
    stage: Stage,
    model: Model,
    storage: StoredType,
    name_pattern: str,
    statistics: str,
) -> list[Output]:
    outputs = []
    for mirrored in (False, True) if recipe.image.flip else (False,):
        # `flip` itself is left out, so that turning it on keeps the plain columns.
        image = {**recipe.image.model_dump(exclude={"flip"}), "mirrored": mirrored}
        settings = {
            "image": {**image, "code_version": _PIXEL_CODE_VERSION},
            "model": model.description.settings,
            "precision": recipe.precision,
            "storage": storage,
        }
        column = Column(
            name=name_pattern.format("_flip" if mirrored else ""),
            fingerprint=digest_json(settings),
            settings=settings,
            conventions={**image, **model.description.conventions},
            dtype=storage,
            dimensions=list(model.description.dimensions),
            statistics=statistics,
        )
        outputs.append(Output(column, stage, model, storage, mirrored))
    return outputs
