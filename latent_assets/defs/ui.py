"""The entry point for the web UI and the daemon, which `workspace.yaml` names."""

import dagster as dg

from latent_assets.defs.wiring import live_definitions, recipe_files


@dg.definitions
def defs() -> dg.Definitions:
    return live_definitions(recipe_files())
