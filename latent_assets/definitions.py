"""The entry point for `dagster asset materialize -m latent_assets.definitions`."""

import dagster as dg

from latent_assets.defs import definitions_from_environment


@dg.definitions
def defs() -> dg.Definitions:
    # `--partition-range` accepts no other backfill policy.
    return definitions_from_environment(dg.BackfillPolicy.single_run())
