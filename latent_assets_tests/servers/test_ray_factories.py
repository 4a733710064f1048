"""Ray's workers build a user's own model from the recipe's folder."""

import json

import pytest

from latent_assets_tests.datasets import call, tool
from latent_assets_tests.servers.test_ray import ray_cluster
from latent_assets_tests.test_factories import CODES, MINE, write_model
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.servers


def test_workers_store_the_same_codes_and_send_the_users_traceback(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_model(project.folder, CODES)
    project.settings["vae"] = MINE
    project.run(store="alone.zarr")
    with ray_cluster(tmp_path) as cluster:
        cluster.second_node()
        run = (tool("latent-assets"), "run", project.recipe_file(ray=cluster.address), "--json")
        result = call(*run, **cluster.environment)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["encoded"]["vae_moments"] == 10
        assert same(view(project.store), view(project.folder / "alone.zarr"))

        write_model(project.folder, "z if len(z) < 3 else 1 / 0")
        result = call(*run, **cluster.environment)
    assert result.returncode == 1
    assert 'my_models.py", line 12, in forward' in result.stderr
