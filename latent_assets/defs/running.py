"""Materializes every asset in this process, for `latent-assets run`."""

import os

import dagster as dg

from latent_assets.defs.assets import build_assets
from latent_assets.errors import RunError
from latent_assets.pipeline import Job, Observer

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def materialize_all(job: Job, observer: Observer) -> None:
    """One run over all shards. It is recorded in `DAGSTER_HOME` if that is set."""
    shards = list(job.shards)
    try:
        with _instance() as instance:
            dg.materialize(
                build_assets(job.recipe, shards, dg.BackfillPolicy.single_run()),
                instance=instance,
                resources={"job": job, "observer": observer},
                run_config=_QUIET,
                tags={
                    "dagster/asset_partition_range_start": shards[0],
                    "dagster/asset_partition_range_end": shards[-1],
                },
            )
    except dg.Failure as failure:
        raise (failure.__cause__ or failure) from None
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None


def _instance() -> dg.DagsterInstance:
    if os.environ.get("DAGSTER_HOME"):
        try:
            return dg.DagsterInstance.get()
        except dg.DagsterError as error:
            raise RunError(f"Dagster cannot use DAGSTER_HOME: {error}") from error
    return dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}})
