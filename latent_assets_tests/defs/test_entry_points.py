"""Dagster's own commands, as processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from latent_assets_tests.datasets import REPOSITORY, call, tool


@pytest.mark.parametrize("with_home", [False, True])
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


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if outcome := condition():
                return outcome
        time.sleep(0.5)
    raise TimeoutError


@pytest.fixture
def graphql(project):
    """`dagster dev`, started with the repository's two configuration files."""
    for name in ("workspace.yaml", "dagster.yaml"):
        shutil.copy(REPOSITORY / name, project.folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [tool("dagster"), "dev", "--host", "127.0.0.1", "--port", str(port)],
        cwd=project.folder,
        env=os.environ | {"LATENT_ASSETS_RECIPE": str(project.recipe_file())},
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def ask(query):
        body, headers = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{port}/graphql", body, headers)
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)["data"]

    yield ask
    server.send_signal(signal.SIGINT)
    server.wait(120)


@pytest.mark.servers
def test_a_backfill_from_the_ui_publishes(graphql, project):
    assets = wait_for(lambda: graphql("{ assetNodes { assetKey { path } } }")["assetNodes"])
    selection = ", ".join(f'{{path: ["{asset["assetKey"]["path"][0]}"]}}' for asset in assets)
    backfill = graphql(
        f"""mutation {{ launchPartitionBackfill(
              backfillParams: {{assetSelection: [{selection}], allPartitions: true}}
            ) {{ ... on LaunchBackfillSuccess {{ backfillId }} }} }}"""
    )["launchPartitionBackfill"]["backfillId"]

    def ending():
        query = f"""{{ partitionBackfillOrError(backfillId: "{backfill}") {{
                         ... on PartitionBackfill {{ status }} }} }}"""
        status = graphql(query)["partitionBackfillOrError"]["status"]
        return status != "REQUESTED" and status

    assert wait_for(ending) == "COMPLETED_SUCCESS"
    assert project.open().keys == list(project.files)
