import json
import subprocess
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from latent_assets.store import verify_store
from latent_assets_tests.datasets import call, tool
from latent_assets_tests.processes import (
    family,
    free_port,
    kill_all,
    started,
    wait_for,
    wait_for_port,
    writing_worker,
)
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.servers


@pytest.fixture
def cluster(tmp_path):
    """Two nodes. Each setting keeps Ray from reaching for an outside address."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    }
    start = tool("ray"), "start", "--block", "--num-cpus=1", "--num-gpus=0"
    start += "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"
    address = f"127.0.0.1:{(port := free_port())}"
    with ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory())  # sockets' paths are limited
        own = "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short}"
        stack.enter_context(started(*start, *own, environment=environment))
        wait_for_port(port)
        node = stack.enter_context(started(*start, f"--address={address}", environment=environment))
        count = f"import ray; ray.init('{address}'); print(ray.cluster_resources()['CPU'])"
        wait_for(lambda: "2.0" in call(tool("python"), "-c", count, **environment).stdout)
        yield SimpleNamespace(address=address, node=node, environment=environment)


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
