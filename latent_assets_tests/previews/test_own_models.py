"""Plans, checks and previews fit whatever a user's own model returns."""

import math

import numpy as np
import pytest
from PIL import Image

from latent_assets.pipeline import checks
from latent_assets.previews import preview_store, suggested_scaling
from latent_assets.previews.drawing import pca_map
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import Project
from latent_assets_tests.test_factories import CODES, MINE, write_model

GREY = "def decode(self, z):\n  return torch.zeros(1, 3, {side}, {side})"


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    project = Project(tmp_path / "project", "")
    project.settings["vae"] = MINE
    return project


def plan_check_and_preview(project):
    """Hold the plan to the run that follows it, and return the examples of the preview."""
    planned = as_json("plan", project.recipe_file(), "--time")
    assert (planned["failures"], planned["seconds"] > 0) == ([], True)
    results, _ = project.encode()
    for name, column in as_json("status", project.store)["columns"].items():
        assert planned["columns"][name]["bytes"] == pytest.approx(column["bytes"], rel=0.03)
    prepared, report = project.prepared(), results["00000"]
    assert list(checks.misaligned_columns(prepared, report)) == []
    for stage in ("vae_moments", "encoder_features"):
        assert list(checks.values_not_finite(prepared, report, stage, reads=True)) == []
    picture, examples = preview_store(project.open(), 2)
    assert isinstance(picture, Image.Image)
    return examples


@pytest.mark.parametrize("returns", [CODES, f"({CODES}).flatten(1)", "(z * 9).long().abs()"])
def test_codes_are_decoded_and_get_no_scaling(mine, returns):
    write_model(mine.folder, returns, members=GREY.format(side=32))
    for example in plan_check_and_preview(mine):
        error = np.square(reference.adm_crop(mine.files[example.key], 32) / 255 - 0.5).mean()
        assert example.psnr == pytest.approx(-10 * math.log10(error), abs=1e-3)
    store = mine.open()
    scaling = suggested_scaling(store.stats("latents"), store.column("moments").conventions)
    assert set(scaling) == {None}


@pytest.mark.parametrize("storage", ["float16", "int8"])
def test_features_that_are_one_vector_get_no_map(mine, storage, caplog):
    write_model(mine.folder, "z.flatten(1)")
    mine.settings["vae"] = {"model": "builtin:tiny"}
    mine.settings["features"] = [MINE | {"name": "vector", "storage": storage}]
    assert [example.features for example in plan_check_and_preview(mine)] == [{}, {}]


@pytest.mark.parametrize(
    ("members", "warning"),
    [
        ("", "has no `decode` method"),
        ("def decode(self, z):\n  return 1 / 0", "ZeroDivisionError"),
        ("def decode(self, z):\n  return z[0]", "must return pixels"),
    ],
)
def test_a_missing_or_faulty_decoder_warns_once(mine, members, warning, caplog):
    write_model(mine.folder, members=members)
    mine.run()
    _, examples = preview_store(mine.open(), 3)
    assert all(each.original is not None and each.reconstruction is None for each in examples)
    assert sum(warning in message for message in caplog.messages) == 1


def test_a_reconstruction_of_another_size_is_shown_without_a_psnr(mine):
    write_model(mine.folder, members=GREY.format(side=64))
    mine.run()
    _, (example,) = preview_store(mine.open(), 1)
    assert (example.reconstruction.shape, example.psnr) == ((64, 64, 3), None)


def test_a_map_leaves_out_a_leading_class_token():
    tokens = np.random.default_rng(0).normal(size=(17, 2))
    np.testing.assert_array_equal(pca_map(tokens), pca_map(tokens[1:]))
    assert pca_map(tokens[:1]).shape == (1, 1, 3)


def test_plan_names_the_module_that_was_edited(mine):
    write_model(mine.folder)
    mine.run()
    write_model(mine.folder, "z + 1")
    why = as_json("plan", mine.recipe_file())["columns"]["moments"]["why"]
    assert why == ["the code of my_models changed"]
