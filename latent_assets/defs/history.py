"""What a Dagster instance knows of one recipe's runs."""

import json
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import dagster as dg

from latent_assets.defs.names import SHARD_ASSETS, Names
from latent_assets.hashing import digest_json
from latent_assets.recipe import Recipe

STORE_TAG = "latent_assets/store"
STATE_TAG = "latent_assets/state"
SILENCE_OF_THE_DEAD = timedelta(minutes=5)

_Status = dg.DagsterRunStatus
_RUNNING = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_FAILURES_RECALLED = 100
_BACKFILLS_RECALLED = 20
_EVENTS_AT_ONCE = 500


class FailedRun(NamedTuple):
    run_id: str
    shards: list[str]
    state: str
    """As `Backlog.state_of` gave it when the run was launched."""
    ended: float


def store_id(recipe: Recipe) -> str:
    return digest_json(recipe.store)[:16]


def shards_config(names: Names, shards: Sequence[str], **others: object) -> dict[str, Any]:
    """For a run whose own partition is the last of these. A range could not leave gaps."""
    return {"ops": {names.of("encode"): {"config": {"shards": list(shards), **others}}}}


class History:
    def __init__(self, instance: dg.DagsterInstance, names: Names, recipe: Recipe) -> None:
        self._instance = instance
        self._names = names
        self._store = store_id(recipe)
        self._keys = set(map(names.key, [*SHARD_ASSETS, "channel_stats"]))

    def register(self, shards: Collection[str], *, removes: bool = True) -> None:
        """Make these partitions, and with `removes` the only ones."""
        name = str(self._names.dynamic_partitions().name)
        known = set(self._instance.get_dynamic_partitions(name))
        if added := [shard for shard in shards if shard not in known]:
            self._instance.add_dynamic_partitions(name, added)
        for shard in known.difference(shards) if removes else ():
            self._instance.delete_dynamic_partition(name, shard)

    def unrecorded(self, assets: Collection[str], shards: Collection[str]) -> dict[str, set[str]]:
        """By asset: the shards that it has never been materialized for."""
        recorded = self._instance.get_materialized_partitions
        return {asset: set(shards) - recorded(self._names.key(asset)) for asset in assets}

    def last_metadata(self, asset: str) -> dict[str, Any]:
        """Of its last materialization."""
        event = self._instance.get_latest_materialization_event(self._names.key(asset))
        return _values(event and event.asset_materialization)

    def metadata_by_shard(self, asset: str, wanted: Sequence[str]) -> dict[str, list[Any]]:
        """Those entries of each shard's last materialization."""
        key, kind = self._names.key(asset), dg.DagsterEventType.ASSET_MATERIALIZATION
        ids, found = list(self._instance.get_latest_storage_id_by_partition(key, kind).values()), {}
        for start in range(0, len(ids), _EVENTS_AT_ONCE):
            page = dg.AssetRecordsFilter(key, storage_ids=ids[start : start + _EVENTS_AT_ONCE])
            for record in self._instance.fetch_materializations(page, _EVENTS_AT_ONCE).records:
                values = _values(record.asset_materialization)
                found[str(record.partition_key)] = list(map(values.get, wanted))
        return found

    def last_verdict(self, asset: str, check: str) -> str | None:
        """Its description."""
        key = dg.AssetCheckKey(self._names.key(asset), check)
        record = self._instance.get_latest_asset_check_evaluation_record(key)
        return getattr(record and record.evaluation, "description", None)  # a planned one has none

    def recall(self, subject: str) -> Any:
        """What `note` was last given, or None."""
        key = self._key_of(subject)
        noted = self._instance.daemon_cursor_storage.get_cursor_values({key})
        return json.loads(noted.get(key, "null"))

    def note(self, subject: str, value: object) -> None:
        noted = {self._key_of(subject): json.dumps(value)}
        self._instance.daemon_cursor_storage.set_cursor_values(noted)

    def fail_dead_runs(self) -> None:
        """Dagster would wait for a killed run for ever, and hold its queue."""
        for record in self._runs(_RUNNING):
            if datetime.now(UTC) - record.update_timestamp > SILENCE_OF_THE_DEAD:
                reason = "Its process has stopped answering. Finished shards are kept."
                self._instance.report_run_failed(record.dagster_run, reason)

    def in_flight(self, shards: Collection[str]) -> set[str] | None:
        """Those that a run or a backfill has taken on. None if there is no such thing at all."""
        # Backfills first: one that ends meanwhile has no runs left to miss.
        claims = [
            self._targets_of(backfill, shards)
            for backfill in self._instance.get_backfills(limit=_BACKFILLS_RECALLED)
            if backfill.status.value == "REQUESTED"
            and self._keys.intersection(backfill.asset_selection or ())
        ]
        runs = (record.dagster_run for record in self._runs([_Status.QUEUED, *_RUNNING]))
        claims += [self._shards_of(run, shards) for run in runs]
        return set().union(*claims) if claims else None

    def failed_runs(self) -> list[FailedRun]:
        """Those of the schedule, newest first."""
        wanted = dg.RunsFilter(statuses=[_Status.FAILURE], tags={STORE_TAG: self._store})
        return [
            FailedRun(run.run_id, self._listed(run), state, record.update_timestamp.timestamp())
            for record in self._instance.get_run_records(wanted, limit=_FAILURES_RECALLED)
            if (state := (run := record.dagster_run).tags.get(STATE_TAG))
        ]

    def _key_of(self, subject: str) -> str:
        return f"latent_assets/{subject}/{self._store}"

    def _runs(self, statuses: list[dg.DagsterRunStatus]) -> list[dg.RunRecord]:
        return [
            record
            for record in self._instance.get_run_records(dg.RunsFilter(statuses=statuses))
            if self._is_ours(record.dagster_run)
        ]

    def _is_ours(self, run: dg.DagsterRun) -> bool:
        if STORE_TAG in run.tags:
            return run.tags[STORE_TAG] == self._store
        is_our_job = run.job_name == self._names.of("backfill")
        return is_our_job or bool(self._keys.intersection(run.asset_selection or ()))

    def _listed(self, run: dg.DagsterRun) -> list[str]:
        ops: Any = run.run_config.get("ops", {})
        return list(ops.get(self._names.of("encode"), {}).get("config", {}).get("shards", []))

    def _shards_of(self, run: dg.DagsterRun, shards: Collection[str]) -> set[str]:
        own = run.tags.get("dagster/partition", "-1")
        ends = (run.tags.get(f"dagster/asset_partition_range_{e}", own) for e in ("start", "end"))
        first, last = map(int, ends)
        return {*self._listed(run), *(shard for shard in shards if first <= int(shard) <= last)}

    def _targets_of(self, backfill: Any, shards: Collection[str]) -> set[str]:
        if not (data := backfill.asset_backfill_data):
            return set(backfill.partition_names or shards)
        subsets = data.target_subset.partitions_subsets_by_asset_key
        ours = (subsets[key] for key in self._keys.intersection(subsets))
        return {shard for subset in ours for shard in subset.get_partition_keys()}


def _values(event: dg.AssetMaterialization | None) -> dict[str, Any]:
    return {name: entry.value for name, entry in event.metadata.items()} if event else {}
