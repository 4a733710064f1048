"""This module holds every use of Dagster that its `@public` API does not cover.

A minor release of Dagster may change any of these members, so `pyproject.toml` bounds its version.
`test_public_api.py` keeps such uses out of the other modules.
"""

import logging
import runpy
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import dagster as dg

HEARTBEAT_TAG = ".dagster/latent_assets_alive"
"""The UI hides a tag with this prefix."""

_BACKFILLS_RECALLED = 20


class Run(NamedTuple):
    run: dg.DagsterRun
    updated: datetime
    assets: Collection[dg.AssetKey]
    """The run selects these assets. A run of a whole job selects none."""
    partition_range: tuple[str, str]
    """The range holds the first and the last key. Both are empty in a run without partitions."""


def find_runs(
    instance: dg.DagsterInstance, wanted: dg.RunsFilter, limit: int | None = None
) -> Iterator[Run]:
    """Yield the runs that pass the filter, newest first."""
    for record in instance.get_run_records(wanted, limit):
        run = record.dagster_run
        partition = run.tags.get("dagster/partition", "")
        first = run.tags.get("dagster/asset_partition_range_start", partition)
        last = run.tags.get("dagster/asset_partition_range_end", partition)
        yield Run(run, record.update_timestamp, run.asset_selection or (), (first, last))


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, reason: str) -> None:
    instance.report_run_failed(run, reason)


def add_run_tags(instance: dg.DagsterInstance, run_id: str, tags: Mapping[str, str]) -> None:
    instance.add_run_tags(run_id, tags)


def backfill_targets(
    instance: dg.DagsterInstance, keys: set[dg.AssetKey], partitions: Collection[str]
) -> Iterator[set[str]]:
    """Yield the partitions that each unfinished backfill of these assets is to materialize."""
    for backfill in instance.get_backfills(limit=_BACKFILLS_RECALLED):
        if backfill.status.value != "REQUESTED" or keys.isdisjoint(backfill.asset_selection or ()):
            continue
        if data := backfill.asset_backfill_data:
            subsets = data.target_subset.partitions_subsets_by_asset_key
            ours = (subsets[key] for key in keys.intersection(subsets))
            yield {partition for subset in ours for partition in subset.get_partition_keys()}
        else:
            yield set(backfill.partition_names or partitions)


def materialized_partitions(instance: dg.DagsterInstance, key: dg.AssetKey) -> set[str]:
    # The public `get_status_by_partition` misses the shards that the sensor has not yet added.
    return set(instance.get_materialized_partitions(key))


def partition_and_metadata(record: dg.EventLogRecord) -> tuple[str | None, dict[str, Any]]:
    event = record.asset_event
    assert event
    return event.partition, {name: value.value for name, value in event.metadata.items()}


def last_check_description(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> str | None:
    record = instance.get_latest_asset_check_evaluation_record(key)
    # A check that is only planned has no description.
    return getattr(record and record.evaluation, "description", None)


def data_version_tags(version: str) -> dict[str, str]:
    """Return the tags that set the data version of a materialization that is not an op's output."""
    return {"dagster/data_version": version, "dagster/data_version_is_user_provided": "true"}


def read_note(instance: dg.DagsterInstance, key: str) -> str | None:
    """Return a text from the instance's key-value table."""
    values = instance.daemon_cursor_storage.get_cursor_values({key})
    # Dagster+ gives user code no such table, and returns an exception in place of the values.
    return values.get(key) if isinstance(values, Mapping) else None


def write_notes(instance: dg.DagsterInstance, notes: Mapping[str, str]) -> None:
    instance.daemon_cursor_storage.set_cursor_values(notes)


def is_lasting(instance: dg.DagsterInstance) -> bool:
    return not instance.is_ephemeral


def keep_log_handlers(instance: dg.DagsterInstance) -> None:
    """Stop this instance from calling `dictConfig`, unless its `dagster.yaml` defines handlers.

    That call closes every log handler of the process, such as the host's log file, and can deadlock
    with a run in another thread.
    """
    if not instance.get_python_log_dagster_handler_config():
        vars(instance)["get_yaml_python_handlers"] = list


def remember_tables(instance: dg.DagsterInstance) -> None:
    """Cache the event log's `has_table`, which would otherwise reconnect for each data version."""
    if has_table := getattr(instance.event_log_storage, "has_table", None):
        vars(instance.event_log_storage)["has_table"] = cache(has_table)


def log_and_repository(
    context: dg.ScheduleEvaluationContext,
) -> tuple[logging.Logger, dg.RepositoryDefinition]:
    return context.log, context.repository_def


def run_command_line(open_instance: Callable[[], dg.DagsterInstance]) -> None:
    """Run Dagster's command line on `sys.argv`, with this instance in place of `DAGSTER_HOME`'s.

    `dagster dev` has no option for an instance's settings, and the user's `dagster.yaml` is not
    ours to edit. The command hands the instance that it gets to the webserver, the daemon and runs.
    """
    with mock.patch.object(dg.DagsterInstance, "get", open_instance):
        runpy.run_module("dagster", run_name="__main__")
