"""The real `CudaDevice` runs on stand-in streams, so that a missing wait shows without a GPU."""

import numpy as np
import pytest
import torch

from latent_assets.models import storing
from latent_assets.models.device import CudaDevice
from latent_assets.models.runner import Runner
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, vae
from latent_assets_tests.models.streams import Machine

IMAGES = crops(16, 3)


class OnStandInStreams(CudaDevice):
    is_cuda = False  # The fused kernels have tests of their own.
    torch_device = torch.device("cpu")

    def fast_precisions(self):
        return []


@pytest.fixture
def encode(vae_folder, monkeypatch):
    monkeypatch.setattr(storing, "in_numpy", storing.in_torch)
    model = vae(vae_folder)
    network = model.load()._replace(cpu_substitutes=())
    monkeypatch.setattr(model, "load", lambda: network)

    def queue_all_and_then_wait(machine):
        with machine.installed():
            device = OnStandInStreams()
            runner = Runner(model, device, "float32", "float32")
            waits = [runner.start(device.upload([image]), ["key"]) for image in IMAGES]
            return np.concatenate([wait().values for wait in waits])

    return queue_all_and_then_wait


def test_queued_batches_wait_for_all_that_they_need(encode, vae_folder):
    values = encode(machine := Machine())
    assert machine.faults == []
    assert reference.worst_error(values, reference.moments(vae_folder, IMAGES)) < 1e-4


@pytest.mark.parametrize(
    ("ignored", "fault"),
    [
        ("wait in upload", "a stream reads"),
        ("wait in download", "a stream reads"),
        ("wait on the host", "the host reads"),
        ("record in upload", "memory could be reused"),
        ("record in download", "memory could be reused"),
    ],
)
def test_each_synchronisation_is_missed_if_it_has_no_effect(encode, ignored, fault):
    encode(machine := Machine(ignored))
    assert any(found.startswith(fault) for found in machine.faults)
