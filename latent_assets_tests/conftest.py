import os
import sys
from contextlib import chdir
from types import SimpleNamespace

import pytest
import torch

from latent_assets.errors import printable
from latent_assets.models import KlVae
from latent_assets.pipeline import running
from latent_assets.sources import stamps
from latent_assets_tests import datasets, seeded
from latent_assets_tests.cli.calling import invoke

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for variable in ("DAGSTER_HOME", "LATENT_ASSETS_RECIPE"):
    os.environ.pop(variable, None)
# diffusers and transformers load weights in another way if accelerate is installed, as the tests of
# the loader need it to be. This process does without it, and the commands that it starts have it.
sys.modules["accelerate"] = None


def pytest_configure(config):
    """Only the tests that ask for a GPU get one. The others hold a CPU's tolerances."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot send a log that names a file whose name is not UTF-8."""
    report = yield
    report.sections = [
        (title, "\n".join(map(printable, text.split("\n")))) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    for variable in ("XDG_STATE_HOME", "LATENT_ASSETS_LOCKS"):
        os.environ[variable] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def retries_at_once(monkeypatch):
    monkeypatch.setattr(running, "SECONDS_BEFORE_RETRIES", (0, 0, 0))


@pytest.fixture(scope="session")
def vae_folder(tmp_path_factory):
    return seeded.save_vae(tmp_path_factory.mktemp("vae"))


@pytest.fixture(scope="session")
def oobleck_folder(tmp_path_factory):
    return seeded.save_oobleck(tmp_path_factory.mktemp("oobleck"))


@pytest.fixture
def project(tmp_path, vae_folder):
    """Give ten images in two classes, and a recipe that makes three shards of them."""
    return datasets.Project(tmp_path, vae_folder)


@pytest.fixture
def networks_loaded_once(monkeypatch):
    """Build each network once, as that would take most of the time in a test of many runs."""
    load, networks = KlVae.load, {}

    def load_once(model):
        if (key := repr(model.description.settings)) not in networks:
            networks[key] = load(model)
        return networks[key]

    monkeypatch.setattr(KlVae, "load", load_once)


@pytest.fixture
def graphs(monkeypatch, tmp_path):
    """Collect the graphs that `torch.compile` traces. Its own backend takes minutes on a CPU."""
    traced, real = [], torch.compile

    def backend(graph, _):
        traced.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda body, **_: real(body, backend=backend))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    return traced


@pytest.fixture
def blind_quick_check(monkeypatch):
    """Make every file look the same, as on a mount whose sizes and times say nothing."""
    status = stamps.file_status(__file__)
    monkeypatch.setattr(stamps, "packed_status", lambda _: status)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Call `latent-assets demo` once, and give its folder, its store and the call's result."""
    folder = tmp_path_factory.mktemp("demo")
    with chdir(folder):
        result = invoke("demo")
    assert result.exit_code == 0, result.stderr
    return SimpleNamespace(
        folder=folder, store=folder / "latent-assets-demo/demo.zarr", result=result
    )
