"""The pipeline as Dagster assets."""

from latent_assets.aliases import keep_released_names
from latent_assets.defs.running import materialize_all
from latent_assets.defs.serving import serve_ui
from latent_assets.defs.wiring import definitions_from_environment, live_definitions, recipe_files

__all__ = [
    "definitions_from_environment",
    "live_definitions",
    "materialize_all",
    "recipe_files",
    "serve_ui",
]
keep_released_names(__name__)
