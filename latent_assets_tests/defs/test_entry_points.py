"""These tests run Dagster's own commands as processes."""

import pytest

from latent_assets_tests.datasets import call, tool


@pytest.mark.parametrize("with_home", [False, True])
@pytest.mark.slow
def test_one_stock_command_publishes_a_new_recipe(project, with_home):
    home = project.folder / "home"
    home.mkdir()
    result = call(
        *(tool("dagster"), "asset", "materialize", "-m", "latent_assets.definitions"),
        *("--select", "*", "--partition-range", "00000...00002"),
        cwd=project.folder,
        LATENT_ASSETS_RECIPE=project.recipe_file(num_workers=1),
        **({"DAGSTER_HOME": home} if with_home else {}),
    )
    assert result.returncode == 0, result.stderr
    assert project.open().keys == list(project.files)
