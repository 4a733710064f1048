"""Heavy imports cost seconds, so each entry point is held to those that it needs."""

import os
import sys

import pytest

from latent_assets_tests.datasets import call

HEAVY = {"accelerate", "dagster", "diffusers", "lightning", "timm", "torch"}


def heavy_imports(code, heavy=HEAVY, **environment):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    result = call(sys.executable, "-c", script, **environment)
    assert result.returncode == 0, result.stderr
    return heavy & set(result.stdout.splitlines()[-1].split())


def test_the_package_and_its_functions_import_nothing_heavy():
    code = "import latent_assets as la; dir(la), la.run, la.Recipe, la.RunError"
    # huggingface_hub must wait for a call, which turns its telemetry off before the import.
    assert heavy_imports(code, HEAVY | {"huggingface_hub", "zarr"}) == set()


def test_reading_a_store_imports_nothing_heavy(project):
    project.run()
    code = f"import latent_assets; latent_assets.open_store('{project.store}').read('moments', [0])"
    assert heavy_imports(code) == set()


def test_the_dataset_and_the_loader_import_only_torch(project):
    project.run()
    code = f"import latent_assets as la; list(la.LatentLoader(la.LatentDataset('{project.store}')))"
    assert heavy_imports(code) == {"torch"}


def test_loading_the_definitions_imports_no_torch(project):
    code = "from latent_assets.definitions import defs; defs().get_repository_def()"
    assert heavy_imports(code, LATENT_ASSETS_RECIPE=project.recipe_file()) == {"dagster"}
    assert not project.store.exists()


@pytest.mark.parametrize("change", [lambda path: None, os.utime, os.unlink])
def test_a_run_that_encodes_nothing_loads_no_model_and_imports_no_torch(project, change):
    project.run(features=["dinov2-vit-s"])
    change(project.source / "cat/1.jpg")
    recipe = project.recipe_file(features=["dinov2-vit-s"])
    code = f"""from latent_assets.cli.commands import app
assert not app(["run", "{recipe}"], standalone_mode=False)"""
    assert heavy_imports(code) == {"dagster"}
