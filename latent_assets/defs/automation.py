"""This module declares the sensor and the schedule, which compare a source with its store.

The sensor adds partitions and records what the store already holds, but launches nothing. The
schedule launches runs for the shards that are missing, stale or damaged.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import dagster as dg

from latent_assets.defs import metadata, unstable_api
from latent_assets.defs.history import STATE_TAG, FailedRun, History
from latent_assets.defs.names import STORE_TAG, Names, shard_assets, store_id
from latent_assets.errors import RecipeError, abridge, printable
from latent_assets.pipeline import (
    PendingWork,
    PreparedRecipe,
    finished_shards,
    list_recipe_source,
    plan_shards,
    prepare_dry_run,
    prepare_pending_work,
    published_coverage,
)
from latent_assets.recipe import Recipe, ScheduleSettings
from latent_assets.sources import Listing
from latent_assets.store import Ledger

_Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation

MAX_EVENTS = 1500
_SECONDS_BETWEEN_TICKS = 15
# The sensor backs off after a slow tick, as listing a large source is slow and costs money on S3.
_BACKOFF_PER_SECOND_OF_WORK = 20
# A shard is recorded again if one of these entries of its metadata has changed.
_COMPARED = ("fingerprint", "samples", "rejected", "missing_captions", "mean", "std")
_GONE = "The published snapshot has gone. Was the store deleted, or is its disk not mounted?"

SECONDS_BEFORE_RETRIES = (60, 4 * 60, 16 * 60, 64 * 60)
# The schedule retries publishing as if it were a shard of this name.
_PUBLISHING = "publishing"


def build_sensor(read_recipe: Callable[[], Recipe], names: Names) -> dg.SensorDefinition:
    @dg.sensor(
        name=names.of("catch_up"),
        description="This sensor adds partitions for new files, and records what the store holds.",
        minimum_interval_seconds=_SECONDS_BETWEEN_TICKS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def catch_up(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        started = time.time()
        if started < float(context.cursor or 0):
            return dg.SensorResult(skip_reason="The sensor rests, as its last tick took long.")
        recipe = read_recipe()
        _refuse_shared_store(recipe, context.repository_def)
        history = History(context.instance, recipe, names)
        events = list(islice(_unrecorded_events(history, recipe), MAX_EVENTS))
        backoff = (time.time() - started) * _BACKOFF_PER_SECOND_OF_WORK
        if backoff > _SECONDS_BETWEEN_TICKS and len(events) < MAX_EVENTS:
            context.update_cursor(str(started + backoff))
        return dg.SensorResult(asset_events=events)

    return catch_up


def _refuse_shared_store(recipe: Recipe, repository: dg.RepositoryDefinition | None) -> None:
    """Raise if two recipes write to one store, as each would supersede the other's snapshot.

    A call of `build_definitions` cannot see the other calls, but a tick sees the whole project.
    """
    assets, store = repository.assets_defs_by_key if repository else {}, store_id(recipe)
    sources = [
        "/".join(key.path)
        for key, definition in assets.items()
        if definition.get_asset_spec(key).tags.get(STORE_TAG) == store
    ]
    if len(sources) > 1:
        raise RecipeError(
            f"the recipes of {' and '.join(sorted(sources))} write to the same store, "
            f"{printable(recipe.store)}. Give each its own."
        )


def _unrecorded_events(history: History, recipe: Recipe) -> Iterator[_Event]:
    """Bring the partitions up to date, and yield the events that Dagster has not yet recorded."""
    history.save_names()
    history.fail_dead_runs()
    listing = list_recipe_source(recipe)
    shards = plan_shards(recipe, listing)
    history.add_partitions(shards, removes_others=True)
    counts = {"files": sum(map(len, listing.files.values())), "shards": len(shards)}
    if history.last_metadata("source") != counts:
        yield dg.AssetObservation(history.names.key("source"), metadata=counts)
    # An active run records its own shards, some only at its end, so this could duplicate events.
    if history.in_flight(shards) is None:
        yield from _events_from_store(history, recipe, listing, shards)


def _events_from_store(
    history: History, recipe: Recipe, listing: Listing, shards: list[str]
) -> Iterator[_Event]:
    ledger, key = Ledger(recipe.store), history.names.key("channel_stats")
    newest = ledger.snapshots.newest()
    check = dg.AssetCheckKey(key, "store_complete")
    was_lost = unstable_api.last_check_description(history.instance, check) == _GONE
    recorded_digest = history.last_metadata("channel_stats").get("fingerprint")
    if recorded_digest and not (newest or was_lost):
        yield dg.AssetCheckEvaluation(key, check.name, False, description=_GONE)
    if not ledger.exists():
        return
    unrecorded = {a: set(shards) - history.recorded_shards(a) for a in shard_assets(recipe)}
    has_new_snapshot = newest is not None and (was_lost or newest.record.digest != recorded_digest)
    if not (has_new_snapshot or any(unrecorded.values())):
        return
    prepared = prepare_dry_run(recipe, listing)
    coverage = published_coverage(prepared) if has_new_snapshot else None
    # A run that published outside this Dagster instance may have rewritten any shard.
    candidates = shards if coverage else sorted(set().union(*unrecorded.values()), key=int)
    known = {a: history.metadata_by_shard(a, _COMPARED) if coverage else {} for a in unrecorded}
    for record in _finished_records(prepared, candidates):
        now = list(map(record.values.get, _COMPARED))
        has_changed = known[record.asset].get(record.shard, now) != now
        if has_changed or record.shard in unrecorded[record.asset]:
            yield record.as_event(history.names, "The sensor found the shard in the store.")
    if coverage:
        values, version = metadata.of_store(coverage, prepared)
        tags = unstable_api.data_version_tags(version)
        yield dg.AssetMaterialization(key, metadata=values, tags=tags)
        yield dg.AssetCheckEvaluation(key, check.name, True, description=coverage.describe())


def _finished_records(
    prepared: PreparedRecipe, shards: list[str]
) -> Iterator[metadata.ShardRecord]:
    """Yield a record for each asset and shard of which the store holds every column."""
    for report in finished_shards(prepared, shards):
        stored = {column.producer for column in report.columns}
        unfinished = {producer.stage for producer in prepared.producers if producer not in stored}
        for asset in shard_assets(prepared.recipe):
            if asset not in unfinished:
                yield metadata.of_shard(asset, report)


def build_schedule(
    read_recipe: Callable[[], Recipe], settings: ScheduleSettings, names: Names, job: Any
) -> dg.ScheduleDefinition:
    def tick(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        log, repository = unstable_api.log_and_repository(context)
        recipe = read_recipe()
        _refuse_shared_store(recipe, repository)
        history = History(context.instance, recipe, names)
        planner = _RunPlanner(prepare_pending_work(recipe), history)
        requests = list(planner.requests())
        for note in planner.notes:
            log.warning(printable(note))
        yield from requests
        if not requests:
            yield dg.SkipReason(printable(" ".join(planner.notes) or "Everything is published."))

    return dg.ScheduleDefinition(
        name=names.of("keep_up_to_date"),
        description="This schedule encodes missing, stale or damaged shards, and then publishes.",
        job=job,
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        execution_fn=tick,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )


class _RunPlanner:
    """The planner decides which runs one tick of the schedule launches."""

    def __init__(self, pending: PendingWork, history: History) -> None:
        self._pending, self._history = pending, history
        self.notes: list[str] = []
        """Each note says which work the tick skips, and why."""

    def requests(self) -> Iterator[dg.RunRequest]:
        """Request separate runs for new work and for retries, so that retries block no new work."""
        pending, history = self._pending, self._history
        if pending.arriving:
            self.notes.append(f"Files are still being copied: {abridge(sorted(pending.arriving))}.")
        history.fail_dead_runs()
        # The writer may be one that Dagster knows nothing of, such as a part of a Slurm array.
        if pending.has_writers():
            self.notes.append("A run is writing to the store.")
            return
        # None means that no run is active. An empty set means that a run is only publishing.
        in_flight = history.in_flight(pending.prepared.shards)
        if in_flight is not None:
            self.notes.append(f"Work is under way: {abridge(sorted(in_flight)) or _PUBLISHING}.")
        work = [shard for shard in pending.shards if shard not in (in_flight or ())]
        if pending.awaits_publishing and in_flight is None:
            work = [_PUBLISHING]
        if not work:
            return

        history.add_partitions(pending.prepared.shards, removes_others=False)
        failed, unfinished = history.failed_runs(), set(work)
        retries: dict[str, None] = {}
        for run in failed:
            # The first unfinished shard probably crashed the run, so it is retried last.
            left = [shard for shard in run.shards or [_PUBLISHING] if shard in unfinished]
            retries |= dict.fromkeys(left[1:] + left[:1])
        if new := [shard for shard in work if shard not in retries]:
            yield self._request("new", new)
        if due := self._due(list(retries), failed):
            yield self._request("retry", due)

    def _due(self, retries: list[str], failed: Sequence[FailedRun]) -> list[str]:
        """Return the failed shards whose retry backoff has elapsed.

        A run counts as an attempt only if it finished no shard, and nothing has changed since.
        """
        attempts: dict[str, list[FailedRun]] = defaultdict(list)
        for run in failed:
            shards = run.shards or [_PUBLISHING]
            if set(retries).issuperset(shards) and run.state == self._pending.state_of(run.shards):
                for shard in shards:
                    attempts[shard].append(run)
        given_up, waiting = [], []
        for shard, runs in attempts.items():
            if len(runs) > len(SECONDS_BEFORE_RETRIES):
                given_up.append(shard)
            elif time.time() < runs[0].ended + SECONDS_BEFORE_RETRIES[len(runs) - 1]:
                waiting.append(shard)
        if given_up:
            self.notes.append(
                f"Work is given up after {len(SECONDS_BEFORE_RETRIES) + 1} failures, until the "
                f"files or the recipe change: {abridge(sorted(given_up), 20)}. "
                f"See the run {attempts[given_up[0]][0].run_id}."
            )
        if waiting:
            self.notes.append(f"Failed work is tried again later: {abridge(sorted(waiting))}.")
        held_back = {*given_up, *waiting}
        return [shard for shard in retries if shard not in held_back]

    def _request(self, run_key: str, work: list[str]) -> dg.RunRequest:
        """Request a run. Dagster compares a schedule's run keys only within one tick."""
        pending, names = self._pending, self._history.names
        shards = [shard for shard in work if shard != _PUBLISHING]
        config = {"resources": {names.resource: {"config": {"plans_new_files": False}}}}
        tags = {STORE_TAG: store_id(pending.prepared.recipe), STATE_TAG: pending.state_of(shards)}
        if not shards:
            selection = [names.key("channel_stats")]
            return dg.RunRequest(run_key, config, tags, asset_selection=selection)
        config |= names.encode_config(shards)
        return dg.RunRequest(run_key, config, tags, partition_key=shards[-1])
