"""This module lists the stages, and makes the producers of the columns that a recipe asks for."""

from collections.abc import Callable
from typing import NamedTuple

from latent_assets.media import Modality, modality_of
from latent_assets.pipeline.columns.contract import ColumnProducer, Stage
from latent_assets.pipeline.columns.samples import feature_producers, vae_producers
from latent_assets.pipeline.columns.text import text_producers
from latent_assets.recipe import Recipe


class StageEntry(NamedTuple):
    section: str
    """A recipe has the stage if this section of it is not empty."""
    make_producers: Callable[[Recipe, Modality], list[ColumnProducer]]
    upstream: str
    """Dagster shows the stage's asset after this one."""
    description: str


STAGE_TABLE: dict[Stage, StageEntry] = {
    "vae_moments": StageEntry(
        "vae",
        vae_producers,
        "raw_shards",
        "The VAE's posterior for each sample: mean, then log-variance, unscaled.",
    ),
    "encoder_features": StageEntry(
        "features",
        feature_producers,
        "vae_moments",
        "Each vision encoder's patch tokens, row for row with the moments.",
    ),
    "text_embeddings": StageEntry(
        "text",
        text_producers,
        "raw_shards",
        "Each text encoder's hidden states for the captions, and its pooled output.",
    ),
}
STAGES = tuple(STAGE_TABLE)


def stages_of(recipe: Recipe) -> list[Stage]:
    return [stage for stage, entry in STAGE_TABLE.items() if getattr(recipe, entry.section)]


def stages_shown(recipe: Recipe) -> tuple[Stage, ...]:
    """Return the stages that a report counts. It always has the moments and the features."""
    shown = {"vae_moments", "encoder_features", *stages_of(recipe)}
    return tuple(stage for stage in STAGES if stage in shown)


def producers_of(recipe: Recipe) -> list[ColumnProducer]:
    """Find and hash the models' weights, and download those that are not cached. No model loads."""
    modality = modality_of(recipe)
    entries = [STAGE_TABLE[stage] for stage in stages_of(recipe)]
    return [producer for entry in entries for producer in entry.make_producers(recipe, modality)]
