"""The recipes' Dagster definitions."""

import os
from collections.abc import Sequence
from pathlib import Path

import dagster as dg

from latent_assets.defs.assets import build_assets, source_spec
from latent_assets.defs.failures import explained
from latent_assets.defs.names import Names, name_recipes
from latent_assets.defs.progress import pulse
from latent_assets.defs.schedule import build_schedule
from latent_assets.defs.sensor import build_sensor
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.errors import RecipeError
from latent_assets.pipeline import (
    Observer,
    PreparedRecipe,
    plan_shards,
    prepare_planned_run,
    prepare_run,
)
from latent_assets.recipe import Recipe, load_recipe
from latent_assets.sources import Stamp

RECIPE_VARIABLE = "LATENT_ASSETS_RECIPE"

# Enough to repay a run's start and its model load, and few enough to see a backfill advance.
_SHARDS_PER_RUN = 64


def recipe_files() -> list[Path]:
    """Those that `LATENT_ASSETS_RECIPE` names, joined as in `PATH`; or else the demo's."""
    named = os.environ.get(RECIPE_VARIABLE) or str(prepare_demo(DEFAULT_FOLDER))
    parts = [named] if os.path.exists(os.path.expanduser(named)) else named.split(os.pathsep)
    return [Path(os.path.abspath(os.path.expanduser(part))) for part in parts if part]


def definitions_from_environment(backfill_policy: dg.BackfillPolicy) -> dg.Definitions:
    """With the partitions that there are now. They need no instance, and no earlier call."""
    parts, files = [], recipe_files()
    for file, names in name_recipes(files).items():
        recipe, names = load_recipe(file), names if names.prefix else Names()
        partitions = dg.StaticPartitionsDefinition(plan_shards(recipe))
        parts.append(_of_recipe(recipe, names, partitions, backfill_policy))
    return _joined(parts)


def live_definitions(files: Sequence[Path]) -> dg.Definitions:
    """With partitions that follow the source, and each recipe's sensor and schedule."""
    parts, stores = [], set()
    for file, names in name_recipes(files).items():
        recipe, policy = load_recipe(file), dg.BackfillPolicy.multi_run(_SHARDS_PER_RUN)
        if recipe.store in stores:
            raise RecipeError(f"two of the recipes write to {recipe.store}. Give each its own.")
        stores.add(recipe.store)
        backfill = dg.define_asset_job(
            names.of("backfill"),
            dg.AssetSelection.groups(names.group),
            description="Encodes shards, and publishes the store if it is then complete.",
        )
        schedules = (
            [build_schedule(file, recipe.schedule, names, backfill)] if recipe.schedule else []
        )
        parts += [
            _of_recipe(recipe, names, names.dynamic_partitions(), policy),
            dg.Definitions(
                jobs=[backfill], schedules=schedules, sensors=[build_sensor(file, names)]
            ),
        ]
    return _joined(parts)


def _of_recipe(
    recipe: Recipe,
    names: Names,
    partitions: dg.PartitionsDefinition[str],
    backfill_policy: dg.BackfillPolicy,
) -> dg.Definitions:
    @dg.resource(
        description="The recipe, joined to its source, its models and its store.",
        config_schema={"plans_new_files": dg.Field(bool, default_value=True)},
        required_resource_keys={"pulse"},
    )
    def prepared(context: dg.InitResourceContext) -> PreparedRecipe:
        with explained():
            return (
                prepare_run if context.resource_config["plans_new_files"] else prepare_planned_run
            )(recipe)

    assets = build_assets(recipe, names, partitions, backfill_policy)
    return dg.Definitions(
        [source_spec(recipe, names), *assets], resources={names.of("job"): prepared}
    )


@dg.resource(description="The quick checks that a run has just made of the shards' files.")
def stamps() -> dict[str, Stamp]:
    return {}


def _joined(parts: Sequence[dg.Definitions]) -> dg.Definitions:
    shared = dg.Definitions(
        resources={"observer": Observer(), "pulse": pulse, "stamps": stamps},
        # A process for each step would cost seconds and gain nothing: the steps form a chain.
        executor=dg.in_process_executor,
    )
    return dg.Definitions.merge(shared, *parts)
