import dagster as dg
import pytest

from latent_assets.defs import definitions_from_environment


@pytest.fixture
def define(project, monkeypatch):
    def define(**changes):
        monkeypatch.setenv("LATENT_ASSETS_RECIPE", str(project.recipe_file(**changes)))
        return definitions_from_environment(dg.BackfillPolicy.single_run())

    return define
