"""The programs in examples/, on the demo's store."""

import json
import os
import re
import runpy
import shutil
import socket
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import latent_assets
from latent_assets import ResumableSampler, open_store
from latent_assets.recipe import load_recipe
from latent_assets_tests.datasets import REPOSITORY, call, tool

TRAIN = REPOSITORY / "examples/train_dit.py"


def steps(result):
    """A row for each: its number, its denoising loss and its alignment loss."""
    assert result.returncode == 0, result.stderr
    return np.array(
        re.findall(r"step (\d+): denoising (\S+), alignment (\S+)", result.stdout), float
    )


def test_zarr_python_alone(demo):
    script = (REPOSITORY / "examples/read_with_zarr.py").read_text()
    blocked = f"import sys; sys.modules['latent_assets'] = None\n{script}"
    result, store = call(sys.executable, "-c", blocked, demo.store), open_store(demo.store)
    mean = store.read("moments", [0]).mean(dtype="float64")
    assert result.stdout == f"{store.keys[0]} (8, 32, 32) {mean}\n"
    assert len(list(filter(None, script.splitlines()))) <= 10


@pytest.mark.slow
def test_a_transformer_learns_and_two_processes_take_over_mid_epoch(demo, tmp_path):
    options = [demo.store, "--checkpoint", tmp_path / "state.pt"]
    alone = steps(call(sys.executable, TRAIN, *options, "--steps", 22, "--workers", 1))
    assert (alone[-4:, 1:].mean(0) < 0.9 * alone[:4, 1:].mean(0)).all()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [tool("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", TRAIN, *options, "--steps", 27]
    result = call(*command, GLOO_SOCKET_IFNAME="lo")
    together, sampler = steps(result), ResumableSampler(range(32), 8)
    sampler.set_epoch(22 // 4)
    keys = [open_store(demo.store).keys[row] for row in list(sampler)[22 % 4]]
    starts = dict(re.findall(r"rank (\d) starts with (\S+)", result.stdout))
    assert starts == {"0": keys[0], "1": keys[4]}
    assert together[:, 0].tolist() == [23, 24, 25, 26, 27]
    assert (together[:, 1:].mean(0) < alone[:4, 1:].mean(0)).all()
    state = torch.load(tmp_path / "state.pt")["loader"]
    assert (state["epoch"], state["position"]) == divmod(27 * 8, 32)


@pytest.mark.slow
def test_the_walk_from_captions_to_a_batch(tmp_path):
    page = (REPOSITORY / "docs/text-to-image.md").read_text()
    path, outputs = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", []
    for kind, block in re.findall(r"```(sh|python|yaml)\n(.*?)```", page, re.S):
        if kind == "yaml":
            (tmp_path / "recipe.yaml").write_text(block)
            assert len(load_recipe(tmp_path / "recipe.yaml").text) == 2
            continue
        shell = ("bash", "-e") if kind == "sh" else (sys.executable,)
        result = call(*shell, "-c", block, cwd=tmp_path, PATH=path)
        assert result.returncode == 0, result.stderr
        outputs.append(result.stdout)
    assert "Captions: 3, and 1 missing" in outputs[1]
    assert "a rocket on its pad at dusk" in outputs[2]
    encoded = json.loads(outputs[3])["encoded"]
    assert encoded == {"vae_moments": 0, "encoder_features": 0, "text_embeddings": 1}


def test_a_study_from_one_recipe(tmp_path):
    made = shutil.ignore_patterns("photos", "sketches", "*.zarr", "*.png")
    folder = shutil.copytree(REPOSITORY / "examples/study", tmp_path / "study", ignore=made)
    runpy.run_path(folder / "make_datasets.py")
    study = SimpleNamespace(**runpy.run_path(folder / "study.py"))

    shapes = [dataset[0]["latents"].shape for dataset in (study.small, study.large)]
    assert shapes == [(4, 32, 32), (4, 64, 64)]
    assert sorted(study.training.keys + study.held_out.keys) == study.small.keys
    assert 0 < len(study.held_out) < len(study.training)
    chosen = [key for key in study.training.keys if key.startswith(("chelsea/", "coffee/"))]
    assert study.ablation.keys == chosen
    drawn = [pair for b in study.batches for pair in zip(b["key"], b["label"], strict=True)]
    assert all(key.startswith(study.mixture.classes[label]) for key, label in drawn)
    assert np.mean(["outline" in key for key, _ in drawn]) == pytest.approx(0.25, abs=0.06)
    assert Image.open(folder / "decoded.png").size == (512, 512)
    assert [len(axes.patches) for axes in study.figure.axes] == [3] * 4
    assert Image.open(folder / "channels.png").size == (1200, 300)


@pytest.mark.slow
def test_a_text_to_image_model_learns_what_its_captions_describe(tmp_path):
    made = shutil.ignore_patterns("images", "*.zarr", "*.png")
    folder = shutil.copytree(REPOSITORY / "examples/text_to_image", tmp_path / "copy", ignore=made)
    runpy.run_path(folder / "make_dataset.py")
    latent_assets.run(folder / "recipe.yaml", num_workers=0)
    assert len(open_store(folder / "images.zarr").rows_by_shape("moments")) == 3

    launch = tool("accelerate"), "launch", "--cpu"
    result = call(*launch, "train.py", "images.zarr", cwd=folder)
    assert result.returncode == 0, result.stderr
    losses = np.array(re.findall(r"loss (\S+)", result.stdout), float)
    assert len(losses) == 16
    assert losses[-1] < 0.4 * losses[0]

    def thumbnail(image):
        return np.asarray(image.resize((2, 2), Image.Resampling.BOX), float)

    keys = re.findall(r"a sample for (\S+):", result.stdout)
    photos = np.stack([thumbnail(Image.open(folder / "images" / key)) for key in keys])
    samples = np.split(np.asarray(Image.open(folder / "samples.png")), len(keys), axis=1)
    distances = [abs(photos - thumbnail(Image.fromarray(one))).mean((1, 2, 3)) for one in samples]
    assert np.argmin(distances, axis=1).tolist() == [0, 1, 2, 3]
