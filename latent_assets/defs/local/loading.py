"""This module loads recipe files as the definitions of our own two entry points.

`--partition-range` needs partitions that exist without an instance, and one run for the whole
range. The UI needs partitions that grow, and several runs for a backfill.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import dagster as dg

from latent_assets.defs.assets import build_assets
from latent_assets.defs.building import define_recipe
from latent_assets.defs.names import Names
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.errors import RecipeError
from latent_assets.pipeline import plan_shards
from latent_assets.recipe import load_recipe

RECIPE_VARIABLE = "LATENT_ASSETS_RECIPE"

# A process for each step would cost seconds and gain nothing, because the steps form a chain.
_IN_ONE_PROCESS = dg.Definitions(executor=dg.in_process_executor)


def recipe_files() -> list[Path]:
    """Return the files that `LATENT_ASSETS_RECIPE` lists as `PATH` would, or else the demo's."""
    named = os.environ.get(RECIPE_VARIABLE) or str(prepare_demo(DEFAULT_FOLDER))
    parts = [named] if os.path.exists(os.path.expanduser(named)) else named.split(os.pathsep)
    return [Path(os.path.abspath(os.path.expanduser(part))) for part in parts if part]


def definitions_from_environment(backfill_policy: dg.BackfillPolicy) -> dg.Definitions:
    """Return the assets of `recipe_files()`, with a fixed partition for each present shard."""
    parts = []
    for file, names in name_recipes(recipe_files()).items():
        recipe, names = load_recipe(file), names if names.prefix else Names()
        partitions = dg.StaticPartitionsDefinition(plan_shards(recipe))
        parts.append(build_assets(recipe, names, partitions, backfill_policy))
    return dg.Definitions.merge(_IN_ONE_PROCESS, *parts)


def live_definitions(files: Sequence[Path]) -> dg.Definitions:
    """Return the UI's definitions, with partitions that follow the source and with automation."""
    stores = [load_recipe(file).store for file in files]
    parts = [define_recipe(file, names) for file, names in name_recipes(files).items()]
    if shared := [store for store in stores if stores.count(store) > 1]:
        raise RecipeError(f"two of the recipes write to {shared[0]}. Give each its own.")
    return dg.Definitions.merge(_IN_ONE_PROCESS, *parts)


def name_recipes(files: Sequence[Path]) -> dict[Path, Names]:
    """Name each recipe after its file, or its folder if the stem is "recipe" or is not unique.

    The name is the recipe's group. If there are several recipes, it is also the key prefix.
    """
    stems = [_identifier(file.stem) for file in files]
    names = [
        _identifier(file.parent.name) if stem == "recipe" or stems.count(stem) > 1 else stem
        for file, stem in zip(files, stems, strict=True)
    ]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RecipeError(f"two of the recipes would be called {repeated[0]!r}. Rename a file.")
    return {
        file: Names(group=name, prefix=name if len(files) > 1 else "")
        for file, name in zip(files, names, strict=True)
    }


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"recipe_{name}".rstrip("_")
