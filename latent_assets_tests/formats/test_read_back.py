"""Each export, read as its trainer reads it."""

import json

import numpy as np
import pytest
import torch

from latent_assets.formats.writers import repa, safetensors_shards, webdataset_shards
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.formats import trainers

LABELS = [0] * 6 + [1] * 4


def export(project, format, out, *options):
    return as_json("export", project.store, "--format", format, "--out", out, *options)


def posterior(project):
    mean, log_variance = np.split(np.stack(list(project.by_key().values())), 2, axis=1)
    return mean, np.exp(log_variance.clip(-30, 20) / 2)


def assert_are_draws(latents, mean, std):
    noise = (np.asarray(latents, np.float64) - mean) / std
    assert abs(noise.mean()) < 0.25
    assert noise.std() == pytest.approx(1, abs=0.15)
    assert (noise[0] - noise[1]).std() > 1  # each sample has noise of its own


def test_repa(images, tmp_path):
    export(images, "repa", tmp_path)
    pixels, moments, labels = map(np.stack, zip(*trainers.repa(tmp_path), strict=True))
    crops = [reference.adm_crop(data, 32) for data in images.files.values()]
    np.testing.assert_array_equal(pixels, np.stack(crops), strict=True)
    np.testing.assert_array_equal(moments, np.concatenate(posterior(images), axis=1), strict=True)
    assert labels.tolist() == LABELS
    listed = json.loads((tmp_path / "images/dataset.json").read_text())
    assert listed == {"labels": [[f"00000/img0000000{n}.png", LABELS[n]] for n in range(10)]}
    assert repa._moments_name(1281166) == "01281/img-mean-std-01281166.npy"


@pytest.mark.parametrize("name", ["folder", "a.zip"])
def test_edm2(images, archives, tmp_path, name):
    export(images, "edm2", tmp_path / name)
    moments, labels = trainers.edm2(tmp_path / name)
    np.testing.assert_array_equal(moments, np.concatenate(posterior(images), axis=1), strict=True)
    assert labels == LABELS
    export(archives, "edm2", tmp_path / "unlabelled" / name)
    assert trainers.edm2(tmp_path / "unlabelled" / name)[1] is None


def test_safetensors(images, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_shards, "FILE_BYTES", 450_000)
    folder = tmp_path / "train_32"
    assert export(images, "safetensors", tmp_path)["path"] == str(folder)
    rows, metadata = trainers.erw(folder)
    stacked = {name: torch.stack([row[name] for row in rows]).numpy() for name in rows[0]}
    np.testing.assert_array_equal(stacked.pop("labels"), np.int64(LABELS), strict=True)
    assert stacked["latents"].dtype == np.float32
    assert_are_draws(stacked.pop("latents") / 0.18215, *posterior(images))
    for number, name in enumerate(["dinov2-vit-s", "timm:resnet18.a1_in1k"]):
        stored = images.open().read(f"features/{name}", range(10))
        np.testing.assert_array_equal(
            stacked.pop(f"encoder_{number}_features"), stored, strict=True
        )
    assert stacked == {}
    assert (folder / "latents_shard02_of_03.safetensors").exists()
    assert metadata[2] == {
        "total_size": "2",
        "dtype": "torch.float32",
        "encoder_types": "dinov2,timm",
        "shard": "2",
        "num_shards": "3",
    }
    index = json.loads((folder / "dataset_index.json").read_text())
    assert index == {"num_shards": 3, "total_samples": 10, "encoder_types": ["dinov2", "timm"]}


def test_npz(images, tmp_path):
    export(images, "npz", tmp_path)
    found = trainers.class_tree(tmp_path, ".npz")
    assert list(found) == [key.replace(".jpg", ".npz") for key in images.files]
    assert [label for _, label in found.values()] == LABELS
    for column in ("moments", "moments_flip"):
        values = np.stack([arrays[column] for arrays, _ in found.values()])
        np.testing.assert_array_equal(values, images.open().read(column, range(10)), strict=True)


def test_audio_npy(sounds, tmp_path):
    export(sounds, "audio-npy", tmp_path)
    found = trainers.class_tree(tmp_path / "train", ".npy")
    assert [
        (name, values.shape, values.dtype, label) for name, (values, label) in found.items()
    ] == [
        ("000/a.npy", (8, 2), np.float16, 0),
        ("000/b.npy", (8, 4), np.float16, 0),
        ("083/c.npy", (8, 1), np.float16, 1),
    ]
    for (values, _), stored in zip(found.values(), sounds.by_key().values(), strict=True):
        np.testing.assert_array_equal(values, stored)


def test_sa1b_npy(archives, tmp_path):
    (tmp_path / "boxes").mkdir()
    export(archives, "sa1b-npy", tmp_path)
    first, second = (trainers.sa1b(tmp_path, f"sa_00000{n}") for n in range(2))
    assert (list(first), first["indices"], second["indices"]) == (
        ["indices", "latents"],
        [2, 9, 10],
        [2],
    )
    latents = np.concatenate([first["latents"][::-1], second["latents"]])
    assert (latents.dtype, latents.shape) == (np.float16, (4, 4, 4, 4))
    assert_are_draws(latents.astype(float) / 0.13025, *posterior(archives))


def test_webdataset(images, tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset_shards, "SAMPLES_PER_SHARD", 4)
    export(images, "webdataset", tmp_path)
    samples = trainers.kdiffusion(f"{tmp_path}/wds/{{00000..00002}}.tar")
    keys, latents, labels = zip(*samples, strict=True)
    assert keys == tuple(map(str, range(10)))
    assert {(z.dtype, z.untyped_storage().nbytes()) for z in latents} == {(torch.bfloat16, 128)}

    written = json.loads((tmp_path / "latent-assets.json").read_text())["keys"]
    order = [list(images.files).index(key) for key in written]
    assert order != sorted(order) == list(range(10))
    assert list(labels) == [LABELS[row] for row in order]
    values = torch.stack(latents).double()
    assert_are_draws(values.numpy(), *(part[order] for part in posterior(images)))
    for name, expected in {"val": values, "sq": values**2}.items():
        found = torch.load(tmp_path / f"avg/{name}.pt", weights_only=True)
        torch.testing.assert_close(found, expected.mean((0, 2, 3)).float())


def test_webdataset_is_float16_after_a_run_in_float16(project, tmp_path):
    project.run(precision="float16")
    export(project, "webdataset", tmp_path / "out")
    assert trainers.kdiffusion(f"{tmp_path}/out/wds/00000.tar")[0][1].dtype == torch.float16
