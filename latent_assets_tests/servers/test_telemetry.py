"""Nothing reports its use, although the user has turned no telemetry off.

`test_ui.py` checks the same of the UI's services, which are slow to start.
"""

import os
import sys
import threading

import pytest

from latent_assets_tests.datasets import call, tool
from latent_assets_tests.remote.stand_in_hub import Hub

pytestmark = pytest.mark.servers


@pytest.fixture
def hub(project, monkeypatch):
    """The hub holds the project's source, and is also where Dagster would send its reports."""
    for name in [name for name in os.environ if "TELEMETRY" in name or name == "DO_NOT_TRACK"]:
        monkeypatch.delenv(name)
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        hub.commit(project.files)
        project.settings["source"] = "hf://datasets/owner/name"
        for name, value in {
            "HOME": project.folder / "user",
            "HF_HOME": project.folder / "user/hub",
            "HF_ENDPOINT": hub.endpoint,
            "HF_HUB_OFFLINE": 0,
            "DAGSTER_TELEMETRY_URL": f"{hub.endpoint}/dagster",
        }.items():
            monkeypatch.setenv(name, str(value))
        yield hub
        hub.shutdown()


def collected_by_dagster(project):
    return [*project.folder.rglob(".telemetry"), *project.folder.rglob("event.log")]


def assert_that_the_hub_heard_nothing_of_us(hub):
    """With telemetry on, huggingface_hub names torch's version, and asks for a list of tools."""
    assert hub.requests
    assert [path for path in hub.requests if "/datasets/owner/name" not in path] == []
    assert [agent for agent in hub.user_agents if "torch/" in agent] == []


def test_a_run_in_a_dagster_home_without_settings_collects_nothing(project, hub, monkeypatch):
    (home := project.folder / "home").mkdir()
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    result = call(tool("latent-assets"), "run", project.recipe_file())
    assert result.returncode == 0, result.stderr
    assert "Telemetry" not in result.stderr
    assert collected_by_dagster(project) == []
    assert_that_the_hub_heard_nothing_of_us(hub)


@pytest.mark.parametrize("module", ["latent_assets.definitions", "latent_assets.defs.ui"])
def test_definitions_that_dagster_loads_tell_the_hub_nothing(project, hub, module):
    code = f"""from {module} import defs
defs()
from latent_assets.remote import hub
hub.list_folder("hf://datasets/owner/name")"""
    result = call(sys.executable, "-c", code, LATENT_ASSETS_RECIPE=project.recipe_file())
    assert result.returncode == 0, result.stderr
    assert_that_the_hub_heard_nothing_of_us(hub)
