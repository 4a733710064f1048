"""These functions begin a run: they list the source, find the models and plan the shards."""

import time
from dataclasses import replace
from pathlib import Path

from latent_assets.media import as_reusing_repa, modality_of
from latent_assets.pipeline.columns.contract import moments_of
from latent_assets.pipeline.columns.table import prefer_stored_float32, producers_of
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import ShardState
from latent_assets.pipeline.sharding import NewFiles, new_shards, present_shards, shards_of_run
from latent_assets.pipeline.trials import CutShard, select
from latent_assets.recipe import Recipe
from latent_assets.sources import CaptionRules, LabelMap, Listing, SourceOptions, list_source
from latent_assets.store import Ledger


def list_recipe_source(recipe: Recipe) -> Listing:
    """Find the files of the recipe's source, without opening a sample."""
    options = SourceOptions(
        modality_of(recipe).file_types,
        recipe.members,
        LabelMap(Path(recipe.label_map)) if recipe.label_map else None,
        recipe.columns,
        CaptionRules(
            recipe.captions is not False,
            recipe.needs_captions,
            recipe.members.caption,
            recipe.columns.caption,
        ),
        recipe.strict,
    )
    return list_source(recipe.source, recipe.split, recipe.store, options)


def plan_shards(recipe: Recipe, listing: Listing | None = None) -> list[str]:
    """Return the names of the shards that a run would work on. Nothing is written."""
    ledger, listing = Ledger(recipe.store), listing or list_recipe_source(recipe)
    planned = ledger.planned_shards()
    present = present_shards(planned | new_shards(planned, listing, recipe.shard_size), listing)
    return list(select(present, recipe.limit, listing.origin, ledger).shards)


def prepare_run(recipe: Recipe, listing: Listing | None = None) -> PreparedRecipe:
    """Check the store, the source and the models, and then create the store and extend its plan."""
    return _prepare(recipe, listing, "commit")


def prepare_planned_run(recipe: Recipe) -> PreparedRecipe:
    """Prepare a run of only those files that already have a shard."""
    return _prepare(recipe, None, "leave out")


def prepare_dry_run(recipe: Recipe, listing: Listing | None = None) -> PreparedRecipe:
    """Return what `prepare_run` would, without writing anything."""
    return _prepare(recipe, listing, "preview")


def listed_again(prepared: PreparedRecipe) -> PreparedRecipe:
    """List the source again and update the prepared recipe, ignoring files that have no shard."""
    listing = list_recipe_source(prepared.recipe)
    shards, is_trial = shards_of_run(prepared.ledger, listing, prepared.recipe, "leave out")
    return _without_needless_cut(
        replace(prepared, origin=listing.origin, shards=shards, is_trial=is_trial)
    )


def _prepare(recipe: Recipe, listing: Listing | None, new_files: NewFiles) -> PreparedRecipe:
    started, ledger = time.perf_counter(), Ledger(recipe.store)
    listing = listing or list_recipe_source(recipe)
    if listing.is_paired and not recipe.cache_format:
        recipe = as_reusing_repa(recipe, listing.origin.root)
    producers = [prefer_stored_float32(producer, ledger) for producer in producers_of(recipe)]
    is_all_float32 = all(p.precision == "float32" for p in producers if p.runs_a_model)
    if recipe.precision == "tf32" and is_all_float32:
        # The snapshot records the recipe, and a store that is up to date must not get a new one.
        recipe = recipe.model_copy(update={"precision": "float32"})
    modality, vae = modality_of(recipe), moments_of(producers).conventions
    modality.check_source(listing, vae)
    shards, is_trial = shards_of_run(ledger, listing, recipe, new_files)
    loader = modality.loader(listing, vae)
    prepared = PreparedRecipe(recipe, ledger, producers, listing.origin, loader, shards)
    seconds = time.perf_counter() - started
    return _without_needless_cut(replace(prepared, is_trial=is_trial, seconds_preparing=seconds))


def _without_needless_cut(prepared: PreparedRecipe) -> PreparedRecipe:
    """Undo a trial's cut of a finished shard if it will not publish, to avoid copying rows."""
    for name, shard in prepared.shards.items():
        if isinstance(shard, CutShard) and prepared.why_withheld():
            uncut = replace(prepared, shards=prepared.shards | {name: shard.whole})
            if ShardState.find(uncut, name, uncut.producers).is_current:
                return uncut
    return prepared
