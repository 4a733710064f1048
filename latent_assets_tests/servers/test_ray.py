import json
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from latent_assets.errors import RunError
from latent_assets.pipeline.fleet.devices import WORKER_MODULE
from latent_assets.pipeline.fleet.ray_cluster import _slots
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


@contextmanager
def ray_cluster(tmp_path, *options):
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
        tempfile.TemporaryDirectory() as short,  # Ray's sockets need short paths.
        started(
            *(sys.executable, "-m", ray_nodes.__name__, *options),
            environment=environment | {"RAY_TMPDIR": short, "CUDA_VISIBLE_DEVICES": "99"},
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as nodes,
    ):
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield SimpleNamespace(
            address=address,
            launcher=nodes,
            environment=environment,
            second_node=lambda: psutil.Process(int(nodes.stdout.readline())),
        )


@pytest.fixture
def cluster(tmp_path):
    with ray_cluster(tmp_path) as cluster:
        cluster.node = cluster.second_node()
        yield cluster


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
    assert "Ray has no GPU up" in log
    assert "warning: Ray" not in log
    assert json.loads(output)["samples"] == 144
    assert same(view(project.store), view(project.folder / "alone.zarr"))
    assert verify_store(project.store, repair=False) == []


@pytest.fixture(scope="module")
def autoscaling(tmp_path_factory):
    """The tests share it, so the one that makes it add a node comes last."""
    with ray_cluster(tmp_path_factory.mktemp("ray"), "--autoscale") as cluster:
        yield cluster


def run_on(cluster, project):
    return tool("latent-assets"), "run", project.recipe_file(), "--ray", cluster.address


def test_a_machine_outside_the_cluster_is_told_how_to_join(project, autoscaling):
    # Ray looks for a node among the processes that it can see.
    result = call(
        *("unshare", "--pid", "--fork", "--mount-proc"),
        *run_on(autoscaling, project),
        **autoscaling.environment,
        RAY_gcs_server_request_timeout_seconds=2,
    )
    assert result.returncode == 1
    assert "From another machine, use ray://HOST:10001" in result.stderr


def test_a_cluster_with_no_gpu_up_is_asked_for_one(project, autoscaling):
    print("watch", file=autoscaling.launcher.stdin, flush=True)
    with started(
        *run_on(autoscaling, project), environment=autoscaling.environment, stderr=subprocess.PIPE
    ) as run:
        assert autoscaling.launcher.stdout.readline() == "asked\n"
        run.send_signal(signal.SIGINT)
        _, log = run.communicate(timeout=120)
    assert "warning: Ray has no GPU up. The run encodes on the nodes' CPUs, and asks" in log


def test_a_run_that_is_told_to_wait_for_a_gpu_leaves_the_head_alone(project, autoscaling):
    print("add", file=autoscaling.launcher.stdin, flush=True)
    environment = autoscaling.environment | {"LATENT_ASSETS_RAY_GPUS": 1}
    with started(*run_on(autoscaling, project), environment=environment) as run:
        ancestors_by_worker = {}
        while run.poll() is None:
            for process in family(autoscaling.launcher):
                with suppress(psutil.Error):
                    if WORKER_MODULE in " ".join(process.cmdline()):
                        ancestors_by_worker[process.pid] = process.parents()
            time.sleep(0.5)
    assert run.returncode == 0
    (ancestors,) = ancestors_by_worker.values()
    assert autoscaling.second_node() in ancestors
    assert len(project.open()) == 10


def test_a_fixed_cluster_with_nothing_to_encode_on_is_refused():
    head = {"Alive": True, "Resources": {"memory": 1e9}, "Labels": {}}
    with pytest.raises(RunError, match="has no node with a CPU or a GPU"):
        _slots(SimpleNamespace(nodes=lambda: [head]), wanted_gpus=None)


def test_an_address_without_a_cluster_is_explained(project):
    address = f"127.0.0.1:{free_port()}"
    result = call(tool("latent-assets"), "run", project.recipe_file(), "--ray", address)
    assert result.returncode == 1
    assert f"cannot join the Ray cluster at {address}" in result.stderr
