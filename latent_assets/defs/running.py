"""Materializes every asset in this process, for `latent-assets run`."""

import os
from functools import partial
from typing import Any

import dagster as dg

from latent_assets.defs.assets import build_assets
from latent_assets.errors import RunError
from latent_assets.pipeline import Job, Observer, outstanding_shards

_QUIET: dict[str, Any] = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def materialize_all(job: Job, observer: Observer, rehash: bool = False) -> None:
    """One run. If `DAGSTER_HOME` is set, it is recorded there, with every shard."""
    try:
        # One lease for all steps, so that `gc` cannot come between them.
        with job.lease, _instance() as instance:
            # Dagster takes milliseconds to note a shard, which is wasted if the notes are dropped.
            takes_all = rehash or not instance.is_ephemeral
            shards = list(job.shards) if takes_all else outstanding_shards(job, observer)
            _materialize(job, shards, instance, observer, rehash)
    except dg.Failure as failure:
        raise (failure.__cause__ or failure) from None
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None


def _materialize(
    job: Job, shards: list[str], instance: dg.DagsterInstance, observer: Observer, rehash: bool
) -> None:
    assets = build_assets(job.recipe, shards or list(job.shards), dg.BackfillPolicy.single_run())
    resources = {"job": job, "observer": observer}
    materialize = partial(dg.materialize, assets, instance=instance, resources=resources)
    if not shards:
        materialize(selection="channel_stats", run_config=_QUIET)
        return
    materialize(
        run_config=_QUIET | {"ops": {"encode": {"config": {"rehash": rehash}}}},
        tags={
            "dagster/asset_partition_range_start": shards[0],
            "dagster/asset_partition_range_end": shards[-1],
        },
    )


def _instance() -> dg.DagsterInstance:
    if os.environ.get("DAGSTER_HOME"):
        try:
            return dg.DagsterInstance.get()
        except dg.DagsterError as error:
            raise RunError(f"Dagster cannot use DAGSTER_HOME: {error}") from error
    return dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}})
