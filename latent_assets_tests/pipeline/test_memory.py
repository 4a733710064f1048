"""Running out of memory, as a hook on the real network brings it about."""

import shutil
import weakref

import pytest
import torch

from latent_assets.errors import ModelError
from latent_assets.models import KlVae
from latent_assets.models.device import Device
from latent_assets.pipeline import ShardFailure
from latent_assets_tests.datasets import jpeg, write_files
from latent_assets_tests.seeded import edit_weights
from latent_assets_tests.views import same, view


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def on_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.fixture
def room_for(monkeypatch):
    """Takes how many float32 samples fit. Returns the size of each batch that is then tried."""

    def limit(samples, fail=on_a_gpu):
        load, tried = KlVae.load, []

        def hook(_, inputs):
            tried.append(len(inputs[0]))
            if len(inputs[0]) * inputs[0].element_size() > 4 * samples:
                fail()

        def load_with_hook(model):
            network = load(model)
            network.body.register_forward_pre_hook(hook)
            return network._replace(rescalable={})  # An overflow is then redone, not avoided.

        monkeypatch.setattr(KlVae, "load", load_with_hook)
        return tried

    return limit


@pytest.mark.parametrize("fail", [on_a_gpu, on_the_cpu])
def test_the_batch_halves_and_stays_halved(project, room_for, fail):
    project.settings |= {"shard_size": 8, "batch_size": 8}
    project.run(store="roomy.zarr")
    tried = room_for(3, fail)
    assert project.run() == (10, 0)
    assert tried == [8, 4, 2, 2, 2, 2, 2]
    assert same(view(project.store), view(project.folder / "roomy.zarr"))


def test_the_upload_of_a_batch_that_did_not_fit_is_freed(project, room_for, monkeypatch):
    upload, uploads, still_held = Device.upload, [], []

    def noting_what_is_held(device, arrays):
        still_held.extend(len(held) for each in uploads if (held := each()) is not None)
        uploads.append(weakref.ref(inputs := upload(device, arrays)))
        return inputs

    monkeypatch.setattr(Device, "upload", noting_what_is_held)
    room_for(3)
    project.run(shard_size=8, batch_size=8)
    assert set(still_held) == {2}


def test_a_batch_that_is_redone_in_float32_halves_too(project, room_for, vae_folder):
    folder = shutil.copytree(vae_folder, project.folder / "vae")
    edit_weights(folder, lambda tensors: tensors["encoder.conv_in.weight"].mul_(1e6))
    project.settings |= {"vae": {"model": "vae"}, "shard_size": 10, "batch_size": 10}
    project.run(store="exact.zarr")
    tried = room_for(5)
    project.run(precision="float16")
    assert tried == [2, 2, 10, 10, 5, 5]  # The first two calls measure the error.
    assert same(view(project.store), view(project.folder / "exact.zarr"))


def test_with_no_room_for_one_sample_the_shard_fails_early(project, room_for):
    write_files(project.source, {f"dog/more-{n}.jpg": jpeg(0) for n in range(200)})
    tried = room_for(0)
    results, _ = project.encode(shard_size=300, batch_size=1)
    assert isinstance(results["00000"], ShardFailure)
    assert "too little memory to encode even cat/0.jpg alone" in results["00000"].reason
    assert len(tried) < 20


def test_weights_that_do_not_fit_are_named(project, monkeypatch):
    network = project.prepared().producers[0].model.load()
    monkeypatch.setattr(network.body, "to", lambda *_, **__: on_a_gpu())
    monkeypatch.setattr(KlVae, "load", lambda _: network)
    with pytest.raises(ModelError, match=r"the weights of .*vae.* do not fit"):
        project.run()


def test_another_error_is_not_taken_for_it(project, room_for):
    room_for(1, lambda: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        project.run()
