"""These functions begin a run: they list the source, find the models and plan the shards."""

import time
from dataclasses import replace
from pathlib import Path
from typing import cast

from latent_assets.conventions import MAIN_VIEW
from latent_assets.errors import get_logger
from latent_assets.media import ImageLoader, Loader, as_reusing_repa, modality_of
from latent_assets.media.images.modality import ViewsLoader
from latent_assets.media.images.partners import PartnersLoader
from latent_assets.pipeline.columns.contract import ColumnProducer, moments_of
from latent_assets.pipeline.columns.table import prefer_stored_float32, producers_of
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import ShardState
from latent_assets.pipeline.sharding import NewFiles, new_shards, present_shards, shards_of_run
from latent_assets.pipeline.trials import CutShard, select
from latent_assets.recipe import (
    CaptionSettings,
    DatasetSettings,
    LabelSettings,
    Recipe,
    naming_the_view,
)
from latent_assets.sources import (
    NO_LABEL,
    CaptionRules,
    KeyFilter,
    LabelMap,
    Listing,
    SourceOptions,
    is_clutter,
    list_dataset,
    list_source,
)
from latent_assets.store import Ledger

logger = get_logger(__name__)


def list_recipe_source(recipe: Recipe, quiet: bool = False) -> Listing:
    """Find and describe the files of the recipe's source, without decoding a sample.

    With `quiet`, the description and its warnings are not logged, and `strict` refuses nothing.
    """
    captions = (
        recipe.captions if isinstance(recipe.captions, CaptionSettings) else CaptionSettings()
    )
    labels = recipe.labels if isinstance(recipe.labels, LabelSettings) else LabelSettings()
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
            captions,
        ),
        recipe.strict,
        None if recipe.labels is False else labels,
        KeyFilter(recipe.exclude),
        recipe.accept,
        {name: partner for name, partner in recipe.partners.items() if partner.has_files},
        bool(recipe.repeats),
    )
    if isinstance(recipe.source, DatasetSettings):
        return list_dataset(recipe.source, recipe.split, options, recipe.num_workers, quiet)
    return list_source(recipe.source, recipe.split, recipe.store, options, quiet)


def plan_shards(recipe: Recipe, listing: Listing | None = None) -> list[str]:
    """Return the names of the shards that a run would work on. Nothing is written."""
    ledger, listing = Ledger(recipe.store), listing or list_recipe_source(recipe, quiet=True)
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
    """Return what `prepare_run` would, without writing or logging anything."""
    return _prepare(recipe, listing, "preview")


def listed_again(prepared: PreparedRecipe) -> PreparedRecipe:
    """List the source again and update the prepared recipe, ignoring files that have no shard."""
    listing = list_recipe_source(prepared.recipe, quiet=True)
    shards, is_trial = shards_of_run(prepared.ledger, listing, prepared.recipe, "leave out")
    return _without_needless_cut(
        replace(prepared, origin=listing.origin, shards=shards, is_trial=is_trial)
    )


def _prepare(recipe: Recipe, listing: Listing | None, new_files: NewFiles) -> PreparedRecipe:
    started, ledger = time.perf_counter(), Ledger(recipe.store)
    is_quiet = listing is not None or new_files == "preview"
    listing = listing or list_recipe_source(recipe, is_quiet)
    if listing.is_paired and not recipe.cache_format:
        recipe = as_reusing_repa(recipe, listing.origin.root)
    producers = [prefer_stored_float32(producer, ledger) for producer in producers_of(recipe)]
    is_all_float32 = all(p.precision == "float32" for p in producers if p.runs_a_model)
    if recipe.precision == "tf32" and is_all_float32:
        # The snapshot records the recipe, and a store that is up to date must not get a new one.
        recipe = recipe.model_copy(update={"precision": "float32"})
    loader = _loader_of(recipe, listing, producers)
    shards, is_trial = shards_of_run(ledger, listing, recipe, new_files)
    prepared = PreparedRecipe(recipe, ledger, producers, listing.origin, loader, shards)
    if not is_quiet:
        _warn_of_equal_views(recipe)
        _warn_of_earlier_readings(prepared)
    seconds = time.perf_counter() - started
    return _without_needless_cut(replace(prepared, is_trial=is_trial, seconds_preparing=seconds))


def _loader_of(recipe: Recipe, listing: Listing, producers: list[ColumnProducer]) -> Loader:
    """Check the source against each view, and return one loader for all views or partners."""
    loaders = {}
    for view, own in recipe.by_view().items():
        modality, moments = modality_of(own), moments_of(producers, view)
        vae = moments.conventions if moments else {}
        with naming_the_view(view):
            modality.check_source(listing, vae)
            loaders[view] = modality.loader(listing, vae)
    if recipe.views:  # Only a recipe for images can have views.
        return ViewsLoader(cast(dict[str, ImageLoader], loaders))
    if recipe.partners:  # Such a recipe is for images, and has only the main view.
        return PartnersLoader.of(recipe, vae)
    return loaders[MAIN_VIEW]


def _warn_of_equal_views(recipe: Recipe) -> None:
    first_with: dict[str, str] = {}
    for view, own in recipe.by_view().items():
        first = first_with.setdefault(own.image.model_dump_json(), view)
        if first != view:
            logger.warning(
                "The view %s has the same settings as %s, so the same values are encoded and "
                "stored twice. Change the view or remove it.",
                view,
                f"the view {first}" if first else "`image`",
            )


def _warn_of_earlier_readings(prepared: PreparedRecipe) -> None:
    """Warn if an unchanged archive gives other samples now than in the release that read it."""
    expected = prepared.origin.description.expected
    for name, shard in prepared.shards.items():
        if not (shard.files and shard.files[0] in expected):
            continue
        table = ShardState.find(prepared, name, ()).table
        if not table or table.doubts is not None:
            continue
        found = {
            "labels": max(table.labels, default=NO_LABEL) > NO_LABEL,
            "captions": table.captions,
        }
        archive, faults = shard.files[0], []
        if missed := [what for what in expected[archive] if not found.get(what)]:
            faults.append(f"missed {' and '.join(missed)} in it")
        if clutter := [key for key in table.keys if is_clutter(key.removeprefix(f"{archive}/"))]:
            faults.append(f"stored files of a bin or a cache, such as {clutter[0]}")
        if faults:
            logger.warning(
                "An earlier release read %s, and %s. Run once with --rehash, which reads the "
                "source again and encodes only what the store lacks.",
                archive,
                " and ".join(faults),
            )
            return


def _without_needless_cut(prepared: PreparedRecipe) -> PreparedRecipe:
    """Undo a trial's cut of a finished shard if it will not publish, to avoid copying rows."""
    for name, shard in prepared.shards.items():
        if isinstance(shard, CutShard) and prepared.why_withheld():
            uncut = replace(prepared, shards=prepared.shards | {name: shard.whole})
            if ShardState.find(uncut, name, uncut.producers).is_current:
                return uncut
    return prepared
