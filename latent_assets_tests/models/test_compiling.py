"""When a model is compiled, and how often. A CPU stands in for the GPU."""

import os
import time

import pytest
import torch

from latent_assets.models import fast_paths
from latent_assets.models.device import Device
from latent_assets.models.selection import ModeSelector
from latent_assets_tests import reference
from latent_assets_tests.datasets import spy
from latent_assets_tests.models.gpu_stand_ins import LikeAGpu
from latent_assets_tests.models.running import crops, encoder, vae

IMAGES = crops(32, 4)


def test_pixels_that_need_no_stretching_take_one_graph_too(vae_folder, graphs):
    encode = encoder(vae(vae_folder, pixel_range=(0, 1)), batch_size=4, compile=True)
    encode(IMAGES), encode(IMAGES[:3])
    assert len(graphs) == 1


@pytest.mark.usefixtures("graphs")
def test_each_bucket_is_checked_once(vae_folder, monkeypatch, caplog):
    calls = []

    def wrong_for_wide_images(body):
        return lambda batch: calls.append(batch.shape[-1]) or body(batch) + (batch.shape[-1] > 32)

    monkeypatch.setattr(torch, "compile", wrong_for_wide_images)
    encode = encoder(vae(vae_folder), batch_size=4, compile=True)
    for images in (IMAGES, crops(24), crops(24), crops(40), crops(40)):
        expected = reference.moments(vae_folder, images)
        assert reference.worst_error(encode(images).values, expected) < 1e-4
    assert calls == [32, 32, 24, 24, 24, 40]
    assert caplog.text.count("so it runs without") == 1


@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-4), ("auto", 1e-2)])
def test_one_graph_serves_batches_of_every_size(vae_folder, graphs, caplog, precision, bound):
    encode = encoder(vae(vae_folder), precision, device=LikeAGpu(), batch_size=4, compile=True)
    expected = reference.moments(vae_folder, IMAGES)
    for size in (1, 4, 3, 2):
        encoded = encode(IMAGES[:size])
        assert reference.worst_error(encoded.values, expected[:size]) < bound
        assert encoded.stats.count == size * 4 * 4
    assert len(graphs) == 1
    assert "runs without" not in caplog.text


def test_a_short_batch_costs_no_more_than_its_samples(vae_folder, graphs, monkeypatch):
    sizes = []
    monkeypatch.setattr(torch, "compile", lambda f: lambda x: sizes.append(len(x)) or f(x))
    encode = encoder(vae(vae_folder), batch_size=64, compile=True)
    encode(IMAGES), sizes.clear(), encode(IMAGES[:3])
    assert sizes == [3]


@pytest.mark.parametrize(
    ("device", "setting", "samples", "count"),
    [
        (LikeAGpu, "auto", 10**12, 1),
        (LikeAGpu, "auto", 4, 0),
        (LikeAGpu, False, 10**12, 0),
        (Device, "auto", 10**12, 0),
    ],
)
def test_only_a_long_job_on_a_gpu_is_compiled(vae_folder, graphs, device, setting, samples, count):
    workload = {"samples": samples, "batch_size": 4, "compile": setting}
    encoder(vae(vae_folder), device=device(), **workload)(IMAGES)
    assert len(graphs) == count


@pytest.mark.parametrize(("in_products", "between"), [(9.0, 1.0), (1.0, 9.0)])
def test_the_gain_follows_from_the_time_between_products(monkeypatch, in_products, between):
    now = [0.0]

    def taking(seconds, base):
        class Layer(base):
            def forward(self, batch):
                now[0] += seconds
                return batch

        return Layer

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    product, activation = taking(in_products, torch.nn.Linear), taking(between, torch.nn.ReLU)
    body = torch.nn.Sequential(product(1, 1), activation(), product(1, 1))
    gained = fast_paths.seconds_gained(body, lambda body: body(None), 100, Device())
    cost = fast_paths.SECONDS_TO_START + 2 * fast_paths.SECONDS_PER_PRODUCT
    assert gained == pytest.approx(100 * between * fast_paths.SHARE_SAVED - cost)


def test_the_job_is_as_long_as_what_is_lacking_in_both_orientations(project):
    project.run()
    (project.source / "cat/1.jpg").write_bytes(project.files["cat/1.jpg"] + b"new")
    with spy(ModeSelector, "choose") as choose:
        project.run(image={"size": 32, "flip": True})
    samples, batches, setting, batches_per_shape = choose.call_args.args[-1]
    assert (samples, batches.size, setting, batches_per_shape) == (11, 3, "auto", 11 / 3)


@pytest.mark.usefixtures("graphs")
def test_without_a_compiler_the_model_runs_as_it_is(vae_folder, monkeypatch, caplog):
    def no_compiler(*_):
        raise FileNotFoundError("g++")

    monkeypatch.setattr(torch, "compile", torch._dynamo.optimize(no_compiler))
    values = encoder(vae(vae_folder), compile=True)(IMAGES).values
    assert reference.worst_error(values, reference.moments(vae_folder, IMAGES)) < 1e-4
    assert "fails with torch.compile" in caplog.text
    assert "g++" in caplog.text


def test_a_compiled_batch_halves_when_memory_runs_out(project, graphs, monkeypatch):
    tried = []

    def with_room_for_two(body):
        def call(batch):
            tried.append(len(batch))
            if len(batch) > 2:
                raise torch.OutOfMemoryError
            return body(batch)

        return call

    monkeypatch.setattr(torch, "compile", with_room_for_two)
    assert project.run(compile=True, batch_size=8, shard_size=9) == (10, 0)
    while_checking = [2]
    assert tried == [*while_checking, 8, 4, *[2] * 4]


@pytest.mark.parametrize("chosen", [None, "mine"])
def test_the_cache_outlasts_temporary_files(vae_folder, graphs, tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("LATENT_ASSETS_TUNE_PROCESS", "1")
    if chosen:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / chosen))
    monkeypatch.setattr(torch, "compile", lambda body: body)
    encoder(vae(vae_folder), compile=True)(IMAGES)
    expected = tmp_path / (chosen or "caches/latent-assets/compiled")
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(expected)
