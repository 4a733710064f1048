"""This module offers `build_definitions` as a Component, for projects that `dg` manages."""

import os
from typing import Any

import dagster as dg
from pydantic import Field

from latent_assets.defs.factory import build_definitions
from latent_assets.defs.names import as_identifier


class _Scaffolder(dg.Scaffolder):
    def scaffold(self, request: dg.ScaffoldRequest[Any]) -> None:
        prefix = as_identifier(request.target_path.name)
        dg.scaffold_component(request, {"recipe": "recipe.yaml", "key_prefix": prefix})


@dg.scaffold_with(_Scaffolder)
class LatentAssetsComponent(dg.Component, dg.Model, dg.Resolvable):
    """Caches a dataset's VAE moments and encoder features in a Zarr store, as a recipe says.

    Example:
        A `defs.yaml` beside the recipe holds:

            type: latent_assets.defs.LatentAssetsComponent
            attributes:
              recipe: recipe.yaml
              key_prefix: faces
              pool: gpu
    """

    recipe: str = Field(description="The recipe's file. A relative path starts beside defs.yaml.")
    key_prefix: str | list[str] | None = Field(None, description="The start of each asset key.")
    pool: str | None = Field(None, description="The concurrency pool of the op that encodes.")
    op_tags: dict[str, Any] | None = Field(None, description="The tags of the op that encodes.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        file = context.component_path.file_path / os.path.expanduser(self.recipe)
        return build_definitions(file, self.key_prefix, self.pool, self.op_tags)
