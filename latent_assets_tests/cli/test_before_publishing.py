"""What a user sees of a run that is still going on."""

import logging
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from latent_assets.api import progress
from latent_assets.pipeline import STAGES, describe_rate, encode_shards
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import jpeg, write_files

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


def encode(project, shards, stages=STAGES, **changes):
    list(encode_shards(project.prepared(**changes), shards, stages))


def assert_describes(statistics, vae_folder, crops):
    expected = reference.latent_statistics(reference.moments(vae_folder, crops))
    np.testing.assert_allclose((statistics["mean"], statistics["std"]), expected, 1e-4)


def test_status_shows_the_statistics_of_the_finished_shards_as_partial(project, vae_folder):
    flipped = {"image": {"size": 32, "flip": True}}
    encode(project, ["00001"], stages=(), **flipped)
    assert "statistics" not in invoke("status", project.store).stdout

    encode(project, ["00000", "00002"], **flipped)
    status, files = as_json("status", project.store), list(project.files.values())
    latents = status["statistics"]["latents"]
    assert (status["statistics_are_partial"], latents["shards"], latents["samples"]) == (True, 2, 6)
    crops = [reference.adm_crop(data, 32) for data in files[:4] + files[8:]]
    assert_describes(latents, vae_folder, crops + [np.fliplr(crop) for crop in crops])
    shown = invoke("status", project.store).stdout
    assert "statistics are partial" in shown
    assert f"{latents['std'][0]:.4f}" in shown

    project.run(**flipped)
    assert not as_json("status", project.store)["statistics_are_partial"]
    assert "partial" not in invoke("status", project.store).stdout.partition("\n")[2]


def test_partial_statistics_leave_out_earlier_recipes_and_changed_files(project, vae_folder):
    encode(project, ["00000", "00001"], image={"size": 16, "flip": True})
    encode(project, ["00000", "00002"])
    write_files(project.source, {"cat/0.jpg": jpeg(50)})
    encode(project, ["00000"], stages=())
    latents = as_json("status", project.store)["statistics"]["latents"]
    crops = [reference.adm_crop(project.files[f"dog/{n}.jpg"], 32) for n in (8, 9)]
    assert_describes(latents, vae_folder, crops)


@pytest.mark.parametrize(
    ("samples", "seconds", "words"),
    [(3000, 2, "1,500.0/s"), (5, 5, "1.0/s"), (2, 75, "37.5 s a clip"), (0, 9, "no rate yet")],
)
def test_a_rate_is_never_shown_as_zero(samples, seconds, words):
    assert describe_rate(samples, seconds, "a clip") == words


def test_a_slow_run_shows_seconds_an_image(project, monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(step=300).__next__))
    log = invoke("run", project.recipe_file()).stderr
    assert "3 samples, 100.0 s an image" in log
    assert "/s," not in log


def test_a_trial_is_not_shown_as_an_unfinished_run_and_leaves_the_logger_alone(project, caplog):
    caplog.set_level(logging.ERROR, "latent_assets")
    invoke("run", project.recipe_file(), "--limit", 2)
    shown = invoke("status", project.store).stdout
    assert ("is a trial" in shown, "has planned newer shards" in shown) == (True, False)
    assert logging.getLogger("latent_assets").level == logging.ERROR
