"""The entry point for the web UI, which `workspace.yaml` names."""

from functools import cache

import dagster as dg

from latent_assets.defs.wiring import definitions_from_environment

# Enough to repay a run's start and its model load, and few enough to see a backfill advance.
_SHARDS_PER_RUN = 64


@dg.definitions
@cache  # Dagster asks several times in one process, and each would list the source again
def defs() -> dg.Definitions:
    return definitions_from_environment(dg.BackfillPolicy.multi_run(_SHARDS_PER_RUN))
