import copy

import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch.utils.data import DataLoader, Subset

from latent_assets import LatentDataset
from latent_assets_tests.seeded import save_vae


def epoch_of(loader):
    return torch.cat([batch["latents"] for batch in loader])


def test_a_batch(path):
    batch = next(iter(DataLoader(LatentDataset(path), batch_size=7)))
    assert (batch["latents"].shape, batch["latents"].dtype) == ((7, 4, 8, 8), torch.float32)
    assert batch["features"]["dinov2-vit-s"].shape == (7, 16, 384)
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
    dataset = copy.deepcopy(LatentDataset(path))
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


def test_each_row_of_a_batch_has_the_features_of_its_own_orientation(path):
    dataset = LatentDataset(path, latents="moments")
    (batch,) = DataLoader(dataset, 10)
    assert 0 < batch["flipped"].sum() < 10
    for row, flipped in enumerate(batch["flipped"]):
        suffix = "_flip" if flipped else ""
        moments, features = (
            dataset.store.read(column, [row])[0]
            for column in (f"moments{suffix}", f"features{suffix}/dinov2-vit-s")
        )
        np.testing.assert_array_equal(batch["moments"][row], moments, strict=True)
        np.testing.assert_array_equal(batch["features"]["dinov2-vit-s"][row], features, strict=True)


def test_the_mean_and_the_way_back_to_the_decoder(path):
    dataset = LatentDataset(path, "channel", latents="mean", target_std=0.5, flip=False)
    means, stats = dataset.store.read("moments", range(10))[:, :4], dataset.store.stats("latents")
    found = epoch_of(DataLoader(dataset, 4))
    expected = 0.5 * (means - stats.mean[:, None, None]) / stats.std[:, None, None]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_allclose(dataset.denormalize(found), means, atol=1e-6)
    np.testing.assert_allclose(dataset.normalize(torch.from_numpy(means[0])), found[0], atol=1e-6)


def test_sampling_from_raw_moments_is_diffusers(path):
    dataset = LatentDataset(path, latents="moments")
    (batch,) = DataLoader(dataset, 10)
    posterior = DiagonalGaussianDistribution(batch["moments"])
    torch.testing.assert_close(
        dataset.sample(batch["moments"], torch.Generator().manual_seed(1)),
        posterior.sample(torch.Generator().manual_seed(1)) * 0.18215,
    )


def test_a_choice_of_columns_changes_no_value(path):
    whole = LatentDataset(path)[2]
    latents, features = (
        LatentDataset(path, columns=[c])[2] for c in ("moments", "features/dinov2-vit-s")
    )
    assert (latents["features"], "latents" in features) == ({}, False)
    assert torch.equal(latents["latents"], whole["latents"])
    torch.testing.assert_close(features["features"], whole["features"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latents": "means"}, "Did you mean 'mean'"),
        ({"columns": ["features/dinov2"]}, "Did you mean 'features/dinov2-vit-s'"),
        ({"target_std": 0.5}, "needs normalize='channel'"),
        ({"window": 8}, "for audio only"),
    ],
)
def test_wrong_options(path, options, message):
    with pytest.raises(ValueError, match=message):
        LatentDataset(path, **options)


def test_a_subclasss_items_are_those_in_the_batch(path):
    class Unlabelled(LatentDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": -1}

    for dataset in (Unlabelled(path), Subset(Unlabelled(path), [0, 9])):
        assert next(iter(DataLoader(dataset, 2)))["label"].tolist() == [-1, -1]


def test_an_item_can_be_saved(path, tmp_path):
    item = LatentDataset(path)[0]
    torch.save(item, tmp_path / "item.pt")
    assert torch.equal(torch.load(tmp_path / "item.pt")["latents"], item["latents"])
