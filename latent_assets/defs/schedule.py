"""The schedule: it compares the source with the store, and launches what is lacking."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from latent_assets.defs.history import (
    STATE_TAG,
    STORE_TAG,
    FailedRun,
    History,
    shards_config,
    store_id,
)
from latent_assets.defs.names import Names
from latent_assets.errors import RecipeError, abridge, printable
from latent_assets.pipeline import Backlog
from latent_assets.recipe import ScheduleSettings, load_recipe

SECONDS_BEFORE_RETRIES = (60, 4 * 60, 16 * 60, 64 * 60)

_PUBLISHING = "publishing"
"""It is retried as if it were a shard."""


def build_schedule(
    file: Path, settings: ScheduleSettings, names: Names, target: Any
) -> dg.ScheduleDefinition:
    def tick(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        # Read anew, as each run does.
        planner = _Tick(context.instance, Backlog(load_recipe(file)), names)
        requests = list(planner.requests())
        for note in planner.notes:
            context.log.warning(printable(note))
        yield from requests
        if not requests:
            yield dg.SkipReason(printable(" ".join(planner.notes) or "All is published."))

    try:
        return dg.ScheduleDefinition(
            name=names.of("keep_up_to_date"),
            description="Encodes the shards that are missing, stale or damaged, then publishes.",
            job=target,
            cron_schedule=settings.cron,
            execution_timezone=settings.timezone,
            execution_fn=tick,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except dg.DagsterInvalidDefinitionError:
        raise RecipeError(
            f"{file}: schedule is {settings.cron!r}, but takes five fields, such as '0 2 * * *'."
        ) from None


class _Tick:
    def __init__(self, instance: dg.DagsterInstance, backlog: Backlog, names: Names) -> None:
        self._backlog = backlog
        self._names = names
        self._history = History(instance, names, backlog.prepared.recipe)
        self.notes: list[str] = []
        """What is left alone, and why."""

    def requests(self) -> Iterator[dg.RunRequest]:
        """Shards that have failed get a run of their own, so that they hold up no others."""
        backlog, history = self._backlog, self._history
        if backlog.arriving:
            self.notes.append(f"Still being copied: {abridge(sorted(backlog.arriving))}.")
        history.fail_dead_runs()
        # It may be one that Dagster knows nothing of, such as a Slurm array's.
        if backlog.has_writers():
            self.notes.append("A run is writing to the store.")
            return
        taken = history.in_flight(backlog.prepared.shards)
        if taken is not None:
            self.notes.append(f"In flight: {abridge(sorted(taken)) or _PUBLISHING}.")
        work = [shard for shard in backlog.shards if shard not in (taken or ())]
        if backlog.awaits_publishing and taken is None:
            work = [_PUBLISHING]
        if not work:
            return

        history.register(backlog.prepared.shards, removes=False)
        failed = history.failed_runs()
        # A run that died did so on its first unfinished shard, which therefore goes last.
        lacking = set(work)
        suspects: dict[str, None] = {}
        for run in failed:
            left = [shard for shard in run.shards or [_PUBLISHING] if shard in lacking]
            suspects |= dict.fromkeys(left[1:] + left[:1])
        new = [shard for shard in work if shard not in suspects]
        for kind, group in {"new": new, "retry": self._due(list(suspects), failed)}.items():
            if group:
                yield self._request(kind, [shard for shard in group if shard != _PUBLISHING])

    def _due(self, suspects: list[str], failed: Sequence[FailedRun]) -> list[str]:
        """Only a run that got nowhere counts, and only while nothing about it has changed."""
        attempts: dict[str, list[FailedRun]] = defaultdict(list)
        for run in failed:
            shards = run.shards or [_PUBLISHING]
            if set(suspects).issuperset(shards) and run.state == self._backlog.state_of(run.shards):
                for shard in shards:
                    attempts[shard].append(run)
        spent = [shard for shard, runs in attempts.items() if runs[len(SECONDS_BEFORE_RETRIES) :]]
        resting = [
            shard
            for shard, runs in attempts.items()
            if len(runs) <= len(SECONDS_BEFORE_RETRIES)
            and time.time() < runs[0].ended + SECONDS_BEFORE_RETRIES[len(runs) - 1]
        ]
        if spent:
            self.notes.append(
                f"Given up after {len(SECONDS_BEFORE_RETRIES) + 1} failures, until the files or "
                f"the recipe change: {abridge(sorted(spent), 20)}. "
                f"See the run {attempts[spent[0]][0].run_id}."
            )
        if resting:
            self.notes.append(f"Failed, and tried again later: {abridge(sorted(resting))}.")
        held_back = {*spent, *resting}
        return [shard for shard in suspects if shard not in held_back]

    def _request(self, kind: str, shards: list[str]) -> dg.RunRequest:
        """`kind` is the run key, which Dagster compares only within one tick."""
        backlog, names = self._backlog, self._names
        config = {"resources": {names.of("job"): {"config": {"plans_new_files": False}}}}
        tags = {STORE_TAG: store_id(backlog.prepared.recipe), STATE_TAG: backlog.state_of(shards)}
        if not shards:
            selection = [names.key("channel_stats")]
            return dg.RunRequest(kind, config, tags, asset_selection=selection)
        config |= shards_config(names, shards)
        return dg.RunRequest(kind, config, tags, partition_key=shards[-1])
