import json
import secrets
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest

from latent_assets.store import verify_store
from latent_assets_tests.datasets import REPOSITORY, call, tool
from latent_assets_tests.processes import (
    family,
    free_port,
    kill_all,
    started,
    wait_for,
    writing_worker,
)
from latent_assets_tests.servers import ray_nodes
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.servers


@pytest.fixture
def cluster(tmp_path):
    """The home and the last two variables keep Ray from reaching for an outside address."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": home,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    }
    with (
        tempfile.TemporaryDirectory() as short,  # the paths of Ray's sockets are limited
        started(
            *(sys.executable, "-m", ray_nodes.__name__),
            environment=environment | {"RAY_TMPDIR": short},
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
        ) as nodes,
    ):
        address, second = nodes.stdout.readline().split()
        assert address.startswith("127.0.0.1:")
        yield SimpleNamespace(
            address=address, node=psutil.Process(int(second)), environment=environment
        )


@pytest.mark.parametrize("victim", ["actor", "node"])
def test_the_store_equals_that_of_one_process_although_a_worker_is_killed(
    long_project, cluster, victim
):
    project = long_project
    project.run(store="alone.zarr")
    # One is given on the command line, and the other as the UI's runs get it.
    options = ["--ray", cluster.address] if victim == "actor" else []
    recipe = project.recipe_file(ray=None if options else cluster.address)
    with started(
        *(tool("latent-assets"), "run", recipe, "--json", *options),
        environment=cluster.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as run:
        worker = wait_for(lambda: run.poll() is not None or writing_worker(cluster.node), step=0.02)
        assert run.poll() is None, run.communicate()
        kill_all(family(cluster.node) if victim == "node" else [worker.parent()])
        output, log = run.communicate(timeout=300)
    assert run.returncode == 0, log
    assert "was lost with shard" in log
    assert json.loads(output)["samples"] == 144
    assert same(view(project.store), view(project.folder / "alone.zarr"))
    assert verify_store(project.store, repair=False) == []


def test_an_address_without_a_cluster_is_explained(project):
    address = f"127.0.0.1:{free_port()}"
    result = call(tool("latent-assets"), "run", project.recipe_file(), "--ray", address)
    assert result.returncode == 1
    assert f"cannot join the Ray cluster at {address}" in result.stderr
