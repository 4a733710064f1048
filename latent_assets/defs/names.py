"""What a recipe's definitions are called in Dagster."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import dagster as dg

from latent_assets.errors import RecipeError
from latent_assets.pipeline import STAGES, stages_of
from latent_assets.recipe import Recipe

SHARD_ASSETS = ("raw_shards", *STAGES)


def shard_assets(recipe: Recipe) -> list[str]:
    return ["raw_shards", *stages_of(recipe)]


@dataclass(frozen=True)
class Names:
    group: str = "latent_assets"
    prefix: str = ""

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([self.prefix, asset] if self.prefix else asset)

    def of(self, definition: str) -> str:
        """For an op, a job, a resource, a schedule or a sensor."""
        return f"{self.prefix}_{definition}" if self.prefix else definition

    def dynamic_partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.of("latent_assets_shards"))


def name_recipes(files: Sequence[Path]) -> dict[Path, Names]:
    """Each is called after its file, or after its folder where that is not enough."""
    stems = [_identifier(file.stem) for file in files]
    names = [
        _identifier(file.parent.name) if stem == "recipe" or stems.count(stem) > 1 else stem
        for file, stem in zip(files, stems, strict=True)
    ]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise RecipeError(f"two of the recipes would be called {repeated!r}. Rename a file.")
    has_several = len(files) > 1
    return {file: Names(name, name * has_several) for file, name in zip(files, names, strict=True)}


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"recipe_{name}".rstrip("_")
