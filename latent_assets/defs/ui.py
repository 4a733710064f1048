"""This module gives the web UI and the daemon their definitions, as `workspace.yaml` says."""

import dagster as dg

from latent_assets.defs import live_definitions, recipe_files
from latent_assets.models.host import allow_tuning
from latent_assets.remote import turn_off_telemetry


@dg.definitions
def defs() -> dg.Definitions:
    turn_off_telemetry()
    allow_tuning()
    return live_definitions(recipe_files())
