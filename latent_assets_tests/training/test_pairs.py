"""Targets, their control images and their loss masks go through a run, and become batches."""

import logging
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLFlux2
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from latent_assets import (
    DamagedStoreError,
    LatentDataset,
    LatentLoader,
    ResumableSampler,
    mix,
    open_store,
)
from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests.datasets import Project, encoded, picture, write_files
from latent_assets_tests.language_models import save_language_model, save_processor
from latent_assets_tests.seeded import save_clip

WIDE, TALL = (128, 32), (32, 128)
# Each target has the size of a bucket, so the stored mask is the whole file. Its reference follows.
SIZES = [(WIDE, WIDE), (WIDE, TALL), (TALL, TALL), (WIDE, WIDE), (WIDE, TALL), (TALL, TALL)]
BUCKETS = {"size": 64, "crop": "bucket", "step": 32, "flip": True}
CONTROLS = [{"name": "same", "folder": "copies"}, {"name": "own", "folder": "own", "fit": "own"}]


def mask_of(number):
    width, height = SIZES[number][0]
    return np.random.default_rng(number).integers(256, size=(height, width), dtype=np.uint8)


def paired_project(folder, vae_folder):
    """Return a project in which the control `same` is a copy of the target."""
    project = Project(folder, vae_folder)
    for n, (size, own_size) in enumerate(SIZES):
        images = {
            "targets": picture(n).resize(size),
            "copies": picture(n).resize(size),
            "own": picture(10 + n).resize(own_size),
            "masks": Image.fromarray(mask_of(n)),
        }
        write_files(folder, {f"{kind}/{n}.png": encoded(i, "PNG") for kind, i in images.items()})
    project.settings |= {"source": "targets", "controls": CONTROLS, "mask": "masks"}
    project.settings |= {"image": BUCKETS, "precision": "float32"}
    return project


@pytest.fixture(scope="module")
def project(tmp_path_factory, vae_folder):
    project = paired_project(tmp_path_factory.mktemp("pairs"), vae_folder)
    project.run()
    return project


def samples_of(dataset, epochs=3):
    """Yield each sample's row and its batch, with its place there."""
    loader = LatentLoader(dataset, 4)
    for batch in (batch for _ in range(epochs) for batch in loader):
        for place, key in enumerate(batch["key"]):
            yield dataset.store.index(key), batch, place


@pytest.mark.parametrize("normalize", ["model", "channel", "none"])
def test_controls_are_scaled_as_latents_are_and_only_aligned_ones_are_mirrored(project, normalize):
    dataset, flips = LatentDataset(project.store, normalize, latents="mean"), set()
    for row, batch, place in samples_of(dataset):
        flips.add(bool(batch["flipped"][place]))
        torch.testing.assert_close(batch["controls"]["same"], batch["latents"], atol=1e-4, rtol=0)
        own = torch.from_numpy(dataset.store.read("controls/own", [row])[0, :4])
        torch.testing.assert_close(dataset.denormalize(batch["controls"]["own"][place]), own)
    assert flips == {False, True}


def test_a_control_is_sampled_with_noise_of_its_own(project):
    dataset, noises = LatentDataset(project.store, "none", flip=False), []
    for row, batch, place in samples_of(dataset, epochs=10):
        mean, log_variance = np.split(dataset.store.read("moments", [row])[0], 2)
        both = np.stack([batch["latents"][place], batch["controls"]["same"][place]])
        noises.append(((both - mean) / np.exp(log_variance / 2)).reshape(2, -1))
    np.testing.assert_allclose(np.cov(np.concatenate(noises, axis=1)), np.eye(2), atol=0.05)


def test_controls_come_as_moments_if_the_latents_do(project):
    item = LatentDataset(project.store, latents="moments", flip=False)[1]
    np.testing.assert_array_equal(
        item["controls"]["own"], project.open().read("controls/own", [1])[0]
    )


def test_the_mask_is_averaged_to_the_latents_and_mirrored_with_them(project):
    for row, batch, place in samples_of(LatentDataset(project.store)):
        count, _, height, width = batch["latents"].shape
        assert (batch["mask"].shape, batch["mask"].dtype) == (
            (count, 1, height, width),
            torch.float32,
        )
        pixels = mask_of(row)[:, ::-1] if batch["flipped"][place] else mask_of(row)
        expected = pixels.reshape(height, 8, width, 8).mean((1, 3)) / 255
        np.testing.assert_allclose(batch["mask"][place, 0], expected, atol=1e-6)


def test_the_mask_fits_latents_whose_patches_became_channels(project):
    sizes = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 4}
    AutoencoderKLFlux2(latent_channels=4, **sizes).save_pretrained(project.folder / "flux2")
    project.run(store="flux2.zarr", vae={"model": "./flux2"}, controls=CONTROLS[:1])
    for normalize, channels, side in ("model", 16, 16), ("none", 4, 8):
        item = LatentDataset(project.folder / "flux2.zarr", normalize, flip=False)[0]
        grid = 32 // side, 128 // side
        assert item["latents"].shape == item["controls"]["same"].shape == (channels, *grid)
        expected = mask_of(0).reshape(grid[0], side, grid[1], side).mean((1, 3)) / 255
        np.testing.assert_allclose(item["mask"], expected[None], atol=1e-6)


def test_without_a_vae_the_mask_keeps_its_pixels(project):
    text, image = [save_clip(project.folder / "clip")], BUCKETS | {"flip": False}
    project.run(store="text.zarr", vae="none", text=text, controls=None, image=image)
    mask = LatentDataset(project.folder / "text.zarr")[2]["mask"]
    np.testing.assert_allclose(mask, mask_of(2)[None] / 255, atol=1e-6)


@pytest.mark.parametrize("crop", [BUCKETS, {"size": 32}], ids=["buckets", "squares"])
def test_a_batch_has_one_shape_of_the_target_and_of_each_control(project, crop):
    own = CONTROLS[1] | {"image": {"size": 64, "crop": "bucket", "step": 32}}
    project.run(store="shapes.zarr", image=crop, controls=[own])
    dataset = LatentDataset(project.folder / "shapes.zarr")
    expected = [[0, 3], [1, 4], [2, 5]] if crop is BUCKETS else [[0, 3], [1, 2, 4, 5]]
    sampler = ResumableSampler(dataset, 4, tail="keep")
    mixture = mix([dataset[:3], LatentDataset(dataset.store)[3:]])
    loaders = [LatentLoader(dataset, 4), LatentLoader(mixture, 4)]
    for loader in [*loaders, DataLoader(dataset, batch_sampler=sampler)]:
        assert sorted(sorted(int(key[0]) for key in batch["key"]) for batch in loader) == expected
    with pytest.raises(ValueError, match=r"control own has several shapes.*keeps them apart"):
        next(iter(DataLoader(dataset, 2)))


def test_workers_and_items_give_the_same_batches(project):
    dataset = LatentDataset(project.store)
    by_item = LatentLoader(dataset, 4, collate_fn=lambda items: default_collate(items))
    for ours, theirs in zip(LatentLoader(dataset, 4, num_workers=1), by_item, strict=True):
        for field in ("latents", "controls", "mask"):
            torch.testing.assert_close(ours[field], theirs[field], rtol=0, atol=0)


def test_columns_leave_controls_and_the_mask_out(project):
    dataset = LatentDataset(project.store, columns=["moments"])
    assert not dataset[0].keys() & {"controls", "mask"}
    assert sorted(len(batch["key"]) for batch in LatentLoader(dataset, 4)) == [2, 4]
    only = LatentDataset(project.store, columns=["mask", "controls/same"])[0]
    assert (list(only["controls"]), only["mask"].shape) == (["same"], (1, 4, 16))


def test_a_main_view_keeps_the_shapes_of_the_controls(project):
    whole, view = project.open(), project.open().view(None)
    assert LatentDataset(view).shapes().tolist() == LatentDataset(whole).shapes().tolist()


def test_the_store_joins_controls_and_masks(project):
    store = project.open()
    assert store.control_names == ["same", "own"]
    np.testing.assert_allclose(store.stats("controls/same").std, store.stats("latents").std, 1e-4)
    assert store.rows_by_shape("mask")[32, 128].tolist() == [0, 1, 3, 4]
    tall = store.as_zarr(shape=(8, 16, 4))
    np.testing.assert_array_equal(tall["mask"][:], [mask_of(2), mask_of(5)])
    padded = store.to_xarray(pad=True)
    assert padded["mask"].dtype == np.uint8
    np.testing.assert_array_equal(padded["mask"][0], np.pad(mask_of(0), [(0, 96), (0, 0)]))
    assert padded["controls/same"].dims == padded["controls_flip/same"].dims


def test_a_lost_mask_is_never_read_as_black(project, tmp_path):
    path = shutil.copytree(project.store, tmp_path / "copy.zarr")
    assert verify_store(path, repair=False) == []
    store = open_store(path)
    array = store.receipt(store.column("mask"), store.snapshot.shards[0]).arrays[0]
    (path / array.file_name(0)).unlink()
    for read in (
        lambda: [store.read("mask", [row]) for row in range(4)],
        lambda: store.as_zarr(pad=True)["mask"][:],
        lambda: store.to_xarray(pad=True)["mask"].values,
        lambda: list(LatentLoader(LatentDataset(path))),
    ):
        with pytest.raises(DamagedStoreError, match="shard 00000"):
            read()
    (message,) = verify_store(path, repair=False)
    assert array.file_name(0) in message


def test_gc_removes_the_rows_of_a_replaced_mask_and_keeps_the_rest(tmp_path, vae_folder):
    project = paired_project(tmp_path, vae_folder)
    project.run()
    before = len(list(project.store.rglob("c.*")))
    write_files(tmp_path, {"masks/0.png": encoded(Image.new("L", WIDE, 255), "PNG")})
    project.run()
    assert collect_garbage(Ledger(project.store), keep=1).removed_files
    assert len(list(project.store.rglob("c.*"))) == before
    assert verify_store(project.store, repair=False) == []
    assert LatentDataset(project.store)[0]["mask"].unique().tolist() == [1]
    assert not any(project.run())


def test_an_encoder_that_sees_controls_never_gives_an_embedding_without_them(project, caplog):
    save_language_model(project.folder / "qwen", "qwen2_5_vl", 1)
    save_processor(project.folder / "qwen")
    write_files(project.folder, {"targets/0.txt": b"make it blue"})
    text = {"name": "qwen", "model": "./qwen", "style": "qwen-image-edit"}
    image = BUCKETS | {"flip": False}
    project.run(store="edit.zarr", text=[text], image=image, controls=CONTROLS[1:], mask=None)
    dataset = LatentDataset(project.folder / "edit.zarr")
    assert not dataset[1]["has_caption"]
    with caplog.at_level(logging.WARNING):
        empty = dataset.empty_text("qwen")["text"]
    assert "its empty caption was encoded without any" in caplog.text
    assert len(dataset[1]["text"]["qwen"]) > len(empty)
    np.testing.assert_array_equal(
        dataset[1]["text"]["qwen"], dataset.store.read("text/qwen", [1])[0]
    )
    with pytest.raises(ValueError, match="no embedding of the empty caption with those images"):
        LatentDataset(dataset.store, caption_dropout=0.1)
    assert not LatentDataset(dataset.store, caption_dropout=1, columns="moments")[0]["caption"]
