"""`run` takes the options of the scripts that it replaces."""

from unittest import mock

import pytest

from latent_assets.api import recipe_functions
from latent_assets.errors import RunError
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json, invoke


def recipe_for(*options):
    with mock.patch.object(
        recipe_functions, "prepare_run", side_effect=RunError("seen")
    ) as prepare_run:
        assert "seen" in invoke("run", "--store", "out", *options).stderr
    return prepare_run.call_args.args[0]


def test_erws_and_evas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = recipe_for(
        *("--preset", "repa-256", "--data-path", "data", "--data-split", "val"),
        *("--resolution", 512, "--vae-path", "kl16.ckpt", "--batch-size", 7, "--num-workers", 0),
        *("--enc-type", "clip-vit-L, jepa-vit-h=ckpts/ijepa.pth,timm:resnet18"),
    )
    assert (recipe.source, recipe.split) == ((str(tmp_path / "data"),), "val")
    assert (recipe.image.size, recipe.image.decode) == (512, "plain")
    assert (recipe.vae.model, recipe.batch_size, recipe.num_workers) == (
        f"{tmp_path}/kl16.ckpt",
        7,
        0,
    )
    assert [(feature.name, feature.weights) for feature in recipe.features] == [
        ("clip-vit-L", None),
        ("jepa-vit-h", str(tmp_path / "ckpts/ijepa.pth")),
        ("timm:resnet18", None),
    ]
    assert recipe_for("--preset", "repa-256", "--source", "a", "--enc-type", "None").features == ()


@pytest.mark.parametrize(
    ("theirs", "ours"), [("original", "full"), ("natten", "neighborhood"), ("null", "none")]
)
def test_kdiffusions(theirs, ours):
    recipe = recipe_for(
        *("--preset", "kdiffusion-512", "--source", "data", "--side-length", 256),
        *("--vae-attn-impl", theirs, "--use-ollin-vae", "--compile"),
    )
    assert (recipe.image.size, recipe.vae.attention, recipe.compile) == (256, ours, True)
    assert (recipe.vae.model, recipe.precision) == ("madebyollin/sdxl-vae-fp16-fix", "float16")


def test_several_encoders_in_one_run(project):
    names = ["dinov2-vit-s", "timm:resnet18.a1_in1k"]
    as_json("run", project.recipe_file(), "--enc-type", ",".join(names))
    shapes = [project.open().read(f"features/{name}", [0]).shape for name in names]
    assert shapes == [(1, 4, 384), (1, 49, 512)]


def test_compile_reaches_the_model_and_changes_no_fingerprint(project, vae_folder, graphs):
    recipe = project.recipe_file(batch_size=2, precision="float32")
    as_json("run", recipe, "--compile")
    assert "conv2d" in graphs[0].code
    expected = reference.moments(
        vae_folder, [reference.adm_crop(d, 32) for d in project.files.values()]
    )
    assert reference.worst_error(list(project.by_key().values()), expected) < 1e-4
    assert as_json("run", recipe)["encoded"]["vae_moments"] == 0
    assert project.open().version == 1


def test_a_typed_path_is_recorded_without_its_dot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert recipe_for("--source", "a", "--vae-path", "./vae").vae.model == str(tmp_path / "vae")


def test_each_help_shows_only_its_own_options():
    run, plan = (invoke(command, "--help").stdout for command in ("run", "plan"))
    assert ("--part" in run, "--time" in run) == (True, False)
    assert ("--part" in plan, "--time" in plan) == (False, True)
