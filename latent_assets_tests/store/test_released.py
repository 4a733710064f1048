"""Stores written by earlier releases. Never edit or replace an archive here: add another."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from latent_assets import LatentDataset, open_store
from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import jpeg

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(params=["format-1.tar.xz"])
def released(request, tmp_path):
    with tarfile.open(RELEASED / request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", ["images", "audio"])
def test_it_opens_whole_before_and_after_gc(released, name):
    path, expected = released / f"{name}.zarr", json.loads((released / f"{name}.json").read_text())
    values = np.load(released / f"{name}.npz")
    for _ in range(2):
        store = open_store(path)
        assert (store.keys, store.labels.tolist()) == (expected["keys"], expected["labels"])
        assert (store.columns, store.rejects) == (expected["columns"], expected["rejects"])
        for column in store.columns:
            for row in range(len(store)):
                found = store.read(column, [row])[0]
                np.testing.assert_array_equal(found, values[f"{column} {row}"], strict=True)
        np.testing.assert_allclose(store.stats("latents").std, expected["std"], rtol=1e-12)
        assert LatentDataset(path)[0]["latents"].isfinite().all()
        assert verify_store(path, repair=False) == []
        collect_garbage(Ledger(path), keep=1)


def test_a_run_builds_on_it(released):
    assert set(as_json("run", released / "images.yaml")["encoded"].values()) == {0}
    (released / "images/cat/0.jpg").write_bytes(jpeg(50))
    assert set(as_json("run", released / "images.yaml")["encoded"].values()) == {1}
