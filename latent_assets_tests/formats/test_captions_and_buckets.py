"""The formats `webdataset` and `safetensors` hold captions, their embeddings and buckets."""

import io
import json
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
import webdataset
from safetensors.numpy import load_file

import latent_assets as la
from latent_assets_tests.datasets import write_files
from latent_assets_tests.formats.fine_tuning import (
    SIZES,
    assert_is_standard_normal,
    fine_tuning_project,
    noise_in,
    photos,
)

CAPTIONS = [[], ["a dog", "the same dog"], ["sks dog"], ["Kätzchen"]]


@pytest.fixture(scope="module")
def captioned(tmp_path_factory, sharp_vae, clips_folder):
    project = fine_tuning_project(
        tmp_path_factory.mktemp("captioned"),
        sharp_vae,
        image={"size": 64, "crop": "bucket"},
        captions={"several": "all"},
        labels=False,
        repeats=True,
        text=[{"name": "clip", "model": str(clips_folder), "text_mask": True}],
    )
    write_files(project.source, {"bare.jpg": photos(seed=4)["10_sks dog/wide.jpg"]})
    project.run()
    return project


def assert_is_described(store, description):
    """Check a sample's description, and return its row."""
    row = store.index(description["key"])
    width, height = [(192, 108), *SIZES.values()][row]
    assert description["captions"] == CAPTIONS[row]
    assert description["original_size"] == [height, width]
    assert description["target_size"] == [8 * n for n in store.stored_shape("moments", row)[1:]]
    return row


def test_webdataset(captioned, tmp_path):
    report, store = la.export(captioned.store, "webdataset", tmp_path), captioned.open()
    assert report.dropped == ["repeats"]
    rows, noise = [], []
    for tar in json.loads((tmp_path / "buckets.json").read_text()):
        with warnings.catch_warnings(action="ignore"):
            samples = list(webdataset.WebDataset(str(tmp_path / tar["file"]), shardshuffle=False))
        assert len(samples) == tar["samples"]
        for sample in samples:
            tensors = {k: torch.load(io.BytesIO(v)) for k, v in sample.items() if ".pth" in k}
            rows.append(row := assert_is_described(store, json.loads(sample["json"])))
            latent = tensors.pop("latent.pth").float().numpy()
            assert tar["bucket"] == f"{8 * latent.shape[2]}x{8 * latent.shape[1]}"
            noise.append(noise_in(latent, store.read("moments", [row])[0]))
            assert sample["txt"].decode() == [*CAPTIONS[row], ""][0]
            assert "cls.txt" not in sample
            for number, prefix in enumerate(["", "1."] if row == 1 else [""]):
                for kind in ("text", "text_pooled", "text_mask"):
                    expected = store.read_text(f"{kind}/clip", row, number)
                    np.testing.assert_array_equal(tensors.pop(f"{prefix}{kind}.clip.pth"), expected)
            assert tensors == {}
    assert sorted(rows) == [0, 1, 2, 3]
    assert_is_standard_normal(*noise)
    empty = torch.load(tmp_path / "empty_caption/text.clip.pth")
    np.testing.assert_array_equal(empty, store.read_empty("text/clip"))


def test_safetensors(captioned, tmp_path):
    out, store = la.export(captioned.store, "safetensors", tmp_path).path, captioned.open()
    buckets = json.loads((out / "dataset_index.json").read_text())["buckets"]
    assert sorted(buckets) == ["48x80", "64x64", "80x48"]
    rows, noise = [], []
    for number in range(3):
        name = f"shard0{number}_of_03"
        (latents,) = load_file(out / f"latents_{name}.safetensors").values()
        text = load_file(out / f"text_{name}.safetensors")
        lines = (out / f"samples_{name}.jsonl").read_text().splitlines()
        for line, latent, ends in zip(
            lines, latents, pairwise(text["caption_offsets"]), strict=True
        ):
            rows.append(row := assert_is_described(store, json.loads(line)))
            noise.append(noise_in(latent / 0.18215, store.read("moments", [row])[0]))
            assert ends[1] - ends[0] == max(len(CAPTIONS[row]), 1)
            for caption, place in enumerate(range(*ends)):
                found = {"text_pooled/clip": text["text_pooled/clip"][place]}
                for column in ("text/clip", "text_mask/clip"):
                    found[column] = text[column][slice(*text[f"offsets/{column}"][place:][:2])]
                for column, values in found.items():
                    np.testing.assert_array_equal(values, store.read_text(column, row, caption))
    assert sorted(rows) == [0, 1, 2, 3]
    assert_is_standard_normal(*noise)
    empty = load_file(out / "empty_caption.safetensors")["text/clip"]
    np.testing.assert_array_equal(empty, store.read_empty("text/clip"))
