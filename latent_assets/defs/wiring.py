"""One recipe's Dagster definitions."""

import os
from pathlib import Path

import dagster as dg

from latent_assets.defs.assets import build_assets, explained
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.pipeline import Job, Observer, open_job, plan_shards
from latent_assets.recipe import load_recipe

RECIPE_VARIABLE = "LATENT_ASSETS_RECIPE"


def definitions_from_environment(backfill_policy: dg.BackfillPolicy) -> dg.Definitions:
    """The definitions of the recipe that `LATENT_ASSETS_RECIPE` names, or else of the demo."""
    named = os.environ.get(RECIPE_VARIABLE)
    recipe = load_recipe(Path(named).expanduser() if named else prepare_demo(DEFAULT_FOLDER))

    @dg.resource(description="The recipe, joined to its source, its models and its store.")
    def job() -> Job:
        with explained():
            return open_job(recipe)

    return dg.Definitions(
        assets=build_assets(recipe, plan_shards(recipe), backfill_policy),
        resources={"job": job, "observer": Observer()},
        # A process for each step would cost seconds and gain nothing: the steps form a chain.
        executor=dg.in_process_executor,
    )
