import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from latent_assets import LatentDataset
from latent_assets_tests.datasets import Project
from latent_assets_tests.seeded import save_vae


@pytest.fixture(scope="module")
def path(tmp_path_factory, vae_folder):
    project = Project(tmp_path_factory.mktemp("training"), vae_folder)
    project.run(image={"size": 32, "flip": True}, features=["dinov2-vit-s"])
    return project.store


def epoch_of(loader):
    return torch.cat([batch["latents"] for batch in loader])


def test_a_batch(path):
    batch = next(iter(DataLoader(LatentDataset(path), batch_size=7)))
    assert (batch["latents"].shape, batch["latents"].dtype) == ((7, 4, 4, 4), torch.float32)
    assert batch["features"]["dinov2-vit-s"].shape == (7, 4, 384)
    assert batch["label"].tolist() == [0] * 6 + [1]
    assert batch["key"][-1] == "dog/6.jpg"


def test_draws_follow_the_posterior_of_their_orientation(path):
    dataset, draws = LatentDataset(path, normalize="none"), {False: [], True: []}
    for epoch in range(2000):
        dataset.set_epoch(epoch)
        item = dataset[3]
        draws[item["flipped"]].append(item)
    for flipped, items in draws.items():
        suffix = "_flip" if flipped else ""
        mean, log_variance = np.split(dataset.store.read(f"moments{suffix}", [3])[0], 2)
        noise = (np.stack([item["latents"] for item in items]) - mean) / np.exp(log_variance / 2)
        assert 900 < len(items) < 1100
        assert np.abs(noise.mean(0)).max() < 0.13
        assert np.abs(noise.std(0) - 1).max() < 0.1
        features = dataset.store.read(f"features{suffix}/dinov2-vit-s", [3])[0]
        np.testing.assert_array_equal(items[0]["features"]["dinov2-vit-s"], features)


def test_channel_normalisation_gives_unit_channels(path):
    dataset, epochs = LatentDataset(path, normalize="channel"), []
    for epoch in range(100):
        dataset.set_epoch(epoch)
        epochs.append(epoch_of(DataLoader(dataset, batch_size=10)))
    std, mean = torch.std_mean(torch.cat(epochs), (0, 2, 3))
    np.testing.assert_allclose((mean, std), [[0] * 4, [1] * 4], atol=0.03)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, lambda z: z * 0.18215),
        ({"scaling_factor": 1.5, "shift_factor": 0.25}, lambda z: (z - 0.25) * 1.5),
        (
            {"scaling_factor": 0.5, "latents_mean": [1, 2, 3, 4], "latents_std": [2, 2, 4, 4]},
            lambda z: (z - [1, 2, 3, 4]) * 0.5 / [2, 2, 4, 4],
        ),
    ],
)
def test_model_normalisation(project, config, expected):
    project.run(vae={"model": str(save_vae(project.folder / "vae", **config))})
    raw, scaled = (LatentDataset(project.store, mode)[0] for mode in ("none", "model"))
    assert raw["flipped"] is False
    np.testing.assert_allclose(
        scaled["latents"].numpy().T, expected(raw["latents"].numpy().T), atol=1e-6
    )


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_noise_depends_on_seed_and_epoch_but_not_on_workers(path, start):
    dataset = LatentDataset(path)
    workers = DataLoader(
        dataset, 3, num_workers=1, persistent_workers=True, multiprocessing_context=start
    )
    first = epoch_of(workers)
    assert torch.equal(first, epoch_of(DataLoader(dataset, 10)))
    assert not torch.equal(first, epoch_of(DataLoader(LatentDataset(path, seed=1), 10)))
    dataset.set_epoch(1)
    second = epoch_of(workers)
    assert torch.equal(second, epoch_of(DataLoader(dataset, 10)))
    assert not torch.equal(first, second)


def test_an_unknown_normalisation(path):
    with pytest.raises(ValueError, match="Did you mean 'channel'"):
        LatentDataset(path, normalize="channels")
