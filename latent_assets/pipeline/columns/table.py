"""This module lists the stages, and makes the producers of the columns that a recipe asks for."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from latent_assets.conventions import MAIN_VIEW, in_view
from latent_assets.hashing import digest_json
from latent_assets.media import Modality, modality_of
from latent_assets.pipeline.columns.contract import ColumnProducer, Stage
from latent_assets.pipeline.columns.partners import control_producers, mask_producers
from latent_assets.pipeline.columns.samples import feature_producers, vae_producers
from latent_assets.pipeline.columns.text import text_producers
from latent_assets.recipe import Recipe, naming_the_view
from latent_assets.store import Ledger, column_node


class StageEntry(NamedTuple):
    section: str
    """A recipe has the stage if this section of it is not empty."""
    make_producers: Callable[[Recipe, Modality, list[ColumnProducer]], list[ColumnProducer]]
    """This function also gets the producers of the earlier stages."""
    upstream: str
    """Dagster shows the stage's asset after this one, if the recipe has this one."""
    has_views: bool = True
    """Each view of the samples gets columns of its own in this stage."""


STAGE_TABLE: dict[Stage, StageEntry] = {
    "vae_moments": StageEntry("vae", vae_producers, "raw_shards"),
    "encoder_features": StageEntry("features", feature_producers, "vae_moments"),
    "text_embeddings": StageEntry("text", text_producers, "raw_shards", has_views=False),
    "control_moments": StageEntry("controls", control_producers, "vae_moments", has_views=False),
    "loss_masks": StageEntry("mask", mask_producers, "raw_shards", has_views=False),
}
STAGES = tuple(STAGE_TABLE)


def stages_of(recipe: Recipe) -> list[Stage]:
    return [stage for stage, entry in STAGE_TABLE.items() if getattr(recipe, entry.section)]


def upstream_of(stage: Stage, recipe: Recipe) -> str:
    """Return the asset that a stage's asset depends on."""
    upstream = STAGE_TABLE[stage].upstream
    return upstream if upstream in stages_of(recipe) else "raw_shards"


def stages_shown(recipe: Recipe) -> tuple[Stage, ...]:
    """Return the stages that reports list: the recipe's, plus always the moments and features."""
    shown = {"vae_moments", "encoder_features", *stages_of(recipe)}
    return tuple(stage for stage in STAGES if stage in shown)


def producers_of(recipe: Recipe) -> list[ColumnProducer]:
    """Build the producers, which downloads uncached weights and hashes them, but loads no model."""
    entries, producers = [STAGE_TABLE[stage] for stage in stages_of(recipe)], []
    # A view's columns are those of a recipe that has the view as its `image`, under other names.
    for view, own in recipe.by_view().items():
        modality, made = modality_of(own), list[ColumnProducer]()
        for entry in entries:
            if entry.has_views or view == MAIN_VIEW:
                with naming_the_view(view):
                    made += entry.make_producers(own, modality, made)
        producers += [_moved_to(view, producer) for producer in made]
    return producers


def _moved_to(view: str, producer: ColumnProducer) -> ColumnProducer:
    column = producer.column
    names = {"name": in_view(view, column.name), "statistics": in_view(view, column.statistics)}
    return replace(producer, column=column.model_copy(update=names))


def in_float32(producer: ColumnProducer) -> ColumnProducer:
    """Return a float32 copy of a tf32 producer. Any other producer is returned unchanged."""
    if producer.precision != "tf32" or not producer.runs_a_model:
        return producer
    settings = producer.column.settings | {"precision": "float32"}
    changes = {"settings": settings, "fingerprint": digest_json(settings)}
    return replace(producer, column=producer.column.model_copy(update=changes), precision="float32")


def prefer_stored_float32(producer: ColumnProducer, ledger: Ledger) -> ColumnProducer:
    """Switch a tf32 producer to float32, if the store already has shards of the float32 column.

    A column that is stored in float32 satisfies a recipe that asks for it in tf32. A store that has
    both columns continues the published one, or else the one with more written shards.
    """
    twin = in_float32(producer)
    if twin is producer or not ledger.shards_below(column_node(twin.column)):
        return producer
    newest = ledger.snapshots.newest()
    published = set(map(column_node, newest.record.columns)) if newest else set()
    for candidate in (twin, producer):
        if column_node(candidate.column) in published:
            return candidate

    def count_written_shards(candidate: ColumnProducer) -> int:
        shards = ledger.shards_below(column_node(candidate.column))
        receipts = (ledger.receipts(candidate.column, shard) for shard in shards)
        return sum(ledger.files.map(lambda series: bool(series.versions()), receipts))

    return max(producer, twin, key=count_written_shards)
