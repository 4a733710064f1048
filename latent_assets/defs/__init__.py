"""This package presents the pipeline as Dagster assets.

`build_definitions` and `LatentAssetsComponent` add a recipe to a team's own Dagster project. The
subpackage `local` uses the same parts to run Dagster for the command line and for `la.run`.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.defs.building import LatentAssetsComponent, build_definitions
from latent_assets.defs.local.loading import (
    definitions_from_environment,
    live_definitions,
    recipe_files,
)
from latent_assets.defs.local.running import materialize_all
from latent_assets.defs.local.serving import serve_ui

__all__ = [
    "LatentAssetsComponent",
    "build_definitions",
    "definitions_from_environment",
    "live_definitions",
    "materialize_all",
    "recipe_files",
    "serve_ui",
]
keep_released_names(__name__)
