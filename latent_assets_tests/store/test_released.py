"""Earlier releases wrote these stores. Never edit or replace an archive here: add another."""

import doctest
import json
import tarfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from latent_assets import LatentDataset, open_store
from latent_assets.recipe import load_recipe
from latent_assets.store import (
    Ledger,
    collect_garbage,
    gc,
    opening,
    published,
    reader,
    samples,
    verify_store,
)
from latent_assets.store.nodes import array_metadata
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import jpeg

RELEASED = Path(__file__).with_name("released")


ARCHIVES = {
    **dict.fromkeys(["images", "audio"], "format-1.tar.xz"),
    **dict.fromkeys(["buckets", "text", "clips", "imported"], "format-1-more-kinds.tar.xz"),
    **dict.fromkeys(["pairs", "video"], "format-1-pairs-and-video.tar.xz"),
}
RERUN = ["buckets", "text", "clips", "imported", "pairs", "video"]


def unpacked(name, folder):
    with tarfile.open(RELEASED / ARCHIVES[name]) as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_whole(released, name):
    path, expected = released / f"{name}.zarr", json.loads((released / f"{name}.json").read_text())
    values = np.load(released / f"{name}.npz")
    store = open_store(path)
    assert (store.keys, store.labels.tolist()) == (expected["keys"], expected["labels"])
    assert (store.columns, store.rejects) == (expected["columns"], expected["rejects"])
    assert store.captions == expected.get("captions", [None] * len(store))
    for column in store.columns:
        for row in range(len(store)):
            found = store.read(column, [row])[0]
            np.testing.assert_array_equal(found, values[f"{column} {row}"], strict=True)
    np.testing.assert_allclose(store.stats("latents").std, expected["std"], rtol=1e-12)
    assert LatentDataset(path)[0]["latents"].isfinite().all()
    assert verify_store(path, repair=False) == []


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_store_opens_whole_before_and_after_gc(tmp_path, name):
    assert_whole(unpacked(name, tmp_path), name)
    collect_garbage(Ledger(tmp_path / f"{name}.zarr"), keep=1)
    assert_whole(tmp_path, name)


@pytest.mark.parametrize("name", RERUN)
def test_a_run_encodes_nothing_and_loses_nothing(tmp_path, name):
    report = as_json("run", unpacked(name, tmp_path) / f"{name}.yaml", "--strict")
    assert {*report["encoded"].values(), report["added"], report["removed"]} == {0}
    assert list(tmp_path.glob(f"{name}.zarr/columns/**/000002")) == []
    assert_whole(tmp_path, name)


@pytest.mark.parametrize("name", ARCHIVES)
def test_array_metadata_has_the_very_bytes_that_the_release_verifies(tmp_path, name):
    store = open_store(unpacked(name, tmp_path) / f"{name}.zarr")
    for column, shard in product(store.snapshot.columns, store.snapshot.shards):
        for array in store.receipt(column, shard).arrays:
            assert array_metadata(array) == (store.path / array.path / "zarr.json").read_bytes()


@pytest.mark.parametrize("module", [opening, published, samples, reader, gc])
def test_the_examples_in_the_docstrings_hold(tmp_path, monkeypatch, module):
    monkeypatch.chdir(unpacked("text", tmp_path))
    names = {"store": open_store(Path("text.zarr").rename("train.zarr")), "open_store": open_store}
    results = doctest.testmod(module, extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert results.attempted
    assert not results.failed


def test_a_run_builds_on_a_store(tmp_path):
    recipe = unpacked("images", tmp_path) / "images.yaml"
    assert set(as_json("run", recipe)["encoded"].values()) == {0}
    (tmp_path / "images/cat/0.jpg").write_bytes(jpeg(50))
    (tmp_path / "images/dog").rename(tmp_path / "images/fox")
    assert set(as_json("run", recipe)["encoded"].values()) == {1}


def test_a_run_adds_the_lengths_of_the_clips(tmp_path):
    def seconds():
        return [item["total_seconds"] for item in LatentDataset(tmp_path / "clips.zarr")]

    unpacked("clips", tmp_path)
    assert seconds() == pytest.approx([2 * 2048 / 44100, 5 * 2048 / 44100])
    as_json("run", tmp_path / "clips.yaml")
    assert seconds() == pytest.approx([0.1, 0.25])


@pytest.mark.parametrize("name", RERUN)
def test_a_recipe_is_recorded_with_the_keys_that_it_had(tmp_path, name):
    then = open_store(unpacked(name, tmp_path) / f"{name}.zarr").snapshot.recipe
    now = load_recipe(tmp_path / f"{name}.yaml").recorded()
    assert (now.keys(), now["vae"].keys()) == (then.keys(), then["vae"].keys())
