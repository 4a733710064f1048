"""Each step's time is put down to that step. The clock moves only when a test moves it."""

import threading
import time

import pytest
import torch

from latent_assets.media.images import modality as images
from latent_assets.models.selection import ModeSelector
from latent_assets.pipeline.timings import Timings
from latent_assets.recipe import load_recipe
from latent_assets.sources import loose
from latent_assets.sources.loose import SourceFile
from latent_assets.store import ColumnWriter
from latent_assets_tests.cli.calling import as_json, invoke


@pytest.mark.parametrize(
    ("owner", "name", "step", "calls"),
    [
        (ModeSelector, "__init__", "start_up", 1),
        (ModeSelector, "choose", "start_up", 1),
        (SourceFile, "__call__", "read", 10),
        (loose, "Sample", "read", 10),
        (images, "decode_image", "decode", 10),
        (ModeSelector, "compute", "model", 5),
        (ColumnWriter, "append", "write", 5),
        (ColumnWriter, "commit", "write", 3),
    ],
)
def test_the_slow_step_is_named(project, monkeypatch, owner, name, step, calls):
    clock, function = threading.local(), getattr(owner, name)

    def read_clock():
        clock.now = getattr(clock, "now", 0) + 1e-6
        return clock.now

    def taking_a_minute(*arguments, **options):
        clock.now = read_clock() + 60
        return function(*arguments, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(time, "perf_counter", read_clock)
    monkeypatch.setattr(owner, name, taking_a_minute)
    result = as_json("run", project.recipe_file())
    expected = dict.fromkeys(["start_up", "read", "decode", "model", "write"], 0)
    assert result["seconds"] == pytest.approx(expected | {step: 60 * calls}, abs=0.1)
    assert result["bottleneck"] == step


def test_only_a_run_that_writes_reports_its_time(project):
    assert "Bottleneck: " in invoke("run", project.recipe_file()).stderr
    assert "Bottleneck: " not in invoke("run", project.recipe_file()).stderr


@pytest.mark.parametrize(
    ("step", "advice", "before", "after"),
    [
        ("decode", "image.crop: fast", {}, {"image": {"crop": "fast"}}),
        ("model", "precision: auto", {"precision": "float32"}, {}),
        ("model", "precision: auto", {"precision": "tf32"}, {}),
        ("model", "compile: auto", {"compile": False}, {}),
        ("start_up", "compile: auto", {"compile": True}, {}),
        ("write", "compression: none", {"compression": "zstd"}, {}),
        (
            "write",
            "storage: int8",
            {"features": "dinov2-vit-s"},
            {"features": {"name": "dinov2-vit-s", "storage": "int8"}},
        ),
    ],
)
def test_advice_is_given_until_it_is_taken(project, step, advice, before, after):
    timings = Timings()
    timings.is_on_gpu = True
    timings.add("write", 1)
    timings.add(step, 2)
    assert advice in timings.describe(load_recipe(project.recipe_file(**before)))
    assert advice not in timings.describe(load_recipe(project.recipe_file(**after)))
