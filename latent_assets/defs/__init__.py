"""The pipeline as Dagster assets."""

from latent_assets.defs.running import materialize_all
from latent_assets.defs.wiring import definitions_from_environment

__all__ = ["definitions_from_environment", "materialize_all"]
