"""This module is the entry point of `dagster asset materialize -m latent_assets.definitions`."""

from functools import cache

import dagster as dg

from latent_assets.defs import definitions_from_environment
from latent_assets.models.host import allow_tuning
from latent_assets.remote import turn_off_telemetry


@dg.definitions
@cache  # Dagster asks several times in one process, and each call would list the source.
def defs() -> dg.Definitions:
    turn_off_telemetry()
    allow_tuning()
    # `--partition-range` accepts no other backfill policy.
    return definitions_from_environment(dg.BackfillPolicy.single_run())
