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
    Job,
    finished_shards,
    list_recipe_source,
    plan_shards,
    preview_job,
    published_coverage,
)
from latent_assets.recipe import load_recipe
from latent_assets.store import Ledger

_Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation

_SECONDS_BETWEEN_TICKS = 15
# Listing a large source takes long, and on S3 it costs money.
_REST_PER_SECOND_OF_WORK = 20
MAX_EVENTS = 1500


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
    if not (ledger := Ledger(recipe.store)).exists() or history.in_flight(shards) is not None:
        return
    lacking = history.unrecorded(shard_assets(recipe), shards)
    stats = instance.get_latest_materialization_event(names.key("channel_stats"))
    published = {"snapshot": ledger.published_version()}
    knows_snapshot = not published["snapshot"] or (
        stats and stats.asset_materialization and _has(stats.asset_materialization, published)
    )
    if any(lacking.values()) or not knows_snapshot:
        job = preview_job(recipe, listing)
        yield from _shard_events(job, names, lacking)
        if not knows_snapshot and (coverage := published_coverage(job)):
            key = names.key("channel_stats")
            yield dg.AssetMaterialization(key, metadata=metadata.of_coverage(coverage, job))
            yield dg.AssetCheckEvaluation(
                key, "store_complete", passed=True, description=coverage.describe()
            )


def _shard_events(job: Job, names: Names, lacking: dict[str, set[str]]) -> Iterator[_Event]:
    for report in finished_shards(job, sorted(set().union(*lacking.values()), key=int)):
        for asset, shards in lacking.items():
            wanted = sum(output.stage == asset for output in job.outputs)
            found = sum(column.output.stage == asset for column in report.columns)
            if report.shard in shards and found == wanted:
                values = metadata.of_shard(asset, report)
                yield dg.AssetMaterialization(
                    names.key(asset), "Found in the store.", values, report.shard
                )


def _has(event: dg.AssetMaterialization | dg.AssetObservation, values: metadata.Metadata) -> bool:
    found = {name: entry.value for name, entry in event.metadata.items()}
    return all(found.get(name) == value for name, value in values.items())
