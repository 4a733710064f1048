"""A process that is not ours, such as a notebook, is the same after encoding as before."""

import os

import pytest
import torch

from latent_assets.models import device
from latent_assets_tests.models.running import crops, encoder, vae

TUNING = "LATENT_ASSETS_TUNE_PROCESS"


@pytest.fixture(autouse=True)
def as_a_guest(monkeypatch):
    monkeypatch.delenv(TUNING, raising=False)


def test_the_quota_of_cores_holds_only_while_a_model_runs(vae_folder, monkeypatch):
    monkeypatch.setattr(device, "usable_cores", lambda: 1)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    model, seen, before = vae(vae_folder), set(), torch.get_num_threads()
    network = model.load()
    network.prepare.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    monkeypatch.setattr(model, "load", lambda: network)
    torch.set_num_threads(2)
    try:
        encoder(model)(crops(32))
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)


def test_the_compilers_cache_stays_where_it_is(vae_folder, graphs):
    encoder(vae(vae_folder), compile=True)(crops(32))
    assert graphs
    assert "latent-assets/compiled" not in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
