"""The sensor that keeps Dagster's view true to the source and the store. It launches nothing."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import dagster as dg

from latent_assets.defs import metadata
from latent_assets.defs.history import History
from latent_assets.defs.instances import enrol
from latent_assets.defs.names import Names, shard_assets
from latent_assets.pipeline import (
    PreparedRecipe,
    finished_shards,
    list_recipe_source,
    plan_shards,
    prepare_dry_run,
    published_coverage,
)
from latent_assets.recipe import Recipe, load_recipe
from latent_assets.sources import Listing
from latent_assets.store import Ledger

_Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation

_SECONDS_BETWEEN_TICKS = 15
# Listing a large source takes long, and on S3 it costs money.
_REST_PER_SECOND_OF_WORK = 20
MAX_EVENTS = 1500

_CONTENT = ("fingerprint", "samples", "rejected", "missing_captions", "mean", "std")
_GONE = "The published snapshot has gone. Was the store deleted, or is its disk not mounted?"


def build_sensor(file: Path, names: Names) -> dg.SensorDefinition:
    @dg.sensor(
        name=names.of("catch_up"),
        description="Adds partitions for new files, and records what the store already holds.",
        minimum_interval_seconds=_SECONDS_BETWEEN_TICKS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def catch_up(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        if (started := time.time()) < float(context.cursor or 0):
            return dg.SensorResult(skip_reason="Resting, as the last look at the source took long.")
        events = list(islice(_news(context.instance, file, names), MAX_EVENTS))
        rest = (time.time() - started) * _REST_PER_SECOND_OF_WORK * (len(events) < MAX_EVENTS)
        if rest > _SECONDS_BETWEEN_TICKS:
            context.update_cursor(str(started + rest))
        return dg.SensorResult(asset_events=events)

    return catch_up


def _news(instance: dg.DagsterInstance, file: Path, names: Names) -> Iterator[_Event]:
    recipe = load_recipe(file)
    enrol(instance, recipe, names)
    history = History(instance, names, recipe)
    history.fail_dead_runs()
    listing = list_recipe_source(recipe)
    shards = plan_shards(recipe, listing)
    history.register(shards)

    seen = {"files": sum(map(len, listing.files.values())), "shards": len(shards)}
    last = instance.fetch_observations(names.key("source"), limit=1).records
    if not (last and last[0].asset_observation and _has(last[0].asset_observation, seen)):
        yield dg.AssetObservation(names.key("source"), metadata=seen)

    # A run records its own shards, some only when it ends.
    if history.in_flight(shards) is None:
        yield from _news_of_store(history, recipe, names, listing, shards)


def _news_of_store(
    history: History, recipe: Recipe, names: Names, listing: Listing, shards: list[str]
) -> Iterator[_Event]:
    ledger, stats = Ledger(recipe.store), names.key("channel_stats")
    newest = ledger.snapshots.newest()
    was_lost = history.last_verdict("channel_stats", "store_complete") == _GONE
    shown = history.last_metadata("channel_stats").get("fingerprint")
    if shown and not (newest or was_lost):
        yield dg.AssetCheckEvaluation(stats, "store_complete", False, description=_GONE)
    if not ledger.exists():
        return
    lacking = history.unrecorded(shard_assets(recipe), shards)
    is_news = newest is not None and (was_lost or newest.record.digest != shown)
    if not (is_news or any(lacking.values())):
        return
    prepared = prepare_dry_run(recipe, listing)
    # Whoever published without Dagster may have written any shard anew.
    coverage = published_coverage(prepared) if is_news else None
    doubted = shards if coverage else sorted(set().union(*lacking.values()), key=int)
    known = {a: history.metadata_by_shard(a, _CONTENT) if coverage else {} for a in lacking}
    for asset, shard, values in _finished(prepared, doubted):
        content = list(map(values.get, _CONTENT))
        if shard in lacking[asset] or known[asset].get(shard, content) != content:
            yield dg.AssetMaterialization(names.key(asset), "Found in the store.", values, shard)
    if coverage:
        yield dg.AssetMaterialization(stats, metadata=metadata.of_coverage(coverage, prepared))
        yield dg.AssetCheckEvaluation(
            stats, "store_complete", True, description=coverage.describe()
        )


def _finished(
    prepared: PreparedRecipe, shards: list[str]
) -> Iterator[tuple[str, str, metadata.Metadata]]:
    """Each asset and shard that the store holds whole, with its metadata."""
    for report in finished_shards(prepared, shards):
        for asset in shard_assets(prepared.recipe):
            wanted = sum(producer.stage == asset for producer in prepared.producers)
            if sum(column.producer.stage == asset for column in report.columns) == wanted:
                yield asset, report.shard, metadata.of_shard(asset, report)


def _has(event: dg.AssetObservation, values: metadata.Metadata) -> bool:
    return {name: entry.value for name, entry in event.metadata.items()} == values
