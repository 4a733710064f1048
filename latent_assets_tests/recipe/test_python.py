"""A recipe made in Python is the one that the same YAML gives."""

import pickle
from pathlib import Path

import pydantic
import pytest

from latent_assets.errors import RecipeError
from latent_assets.recipe import PRESETS, ImageSettings, Recipe, as_recipe, load_recipe

PLACES = {"source": "in", "store": "out"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"source: in\nstore: out\n{text}")
    return Path(path)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_applies_as_in_a_file(preset):
    recipe = Recipe(preset=preset, **PLACES, storage="float32")
    assert recipe == load_recipe(write("r.yaml", f"preset: {preset}\nstorage: float32"))
    assert recipe == Recipe.model_validate(recipe.recorded()) == pickle.loads(pickle.dumps(recipe))


@pytest.mark.parametrize("image", [{"size": 64}, ImageSettings(size=64)])
def test_paths_and_sections(image, tmp_path):
    recipe = Recipe(preset="mar-256", source=[Path("a")], store=Path("b"), image=image)
    assert (recipe.source, recipe.store) == ((str(tmp_path / "a"),), str(tmp_path / "b"))
    assert (recipe.image.size, recipe.image.flip) == (64, True)


@pytest.mark.parametrize("settings", [{"image": {"sise": 3}}, {"limit": 0}, {"preset": "repa"}])
def test_a_mistake_has_the_message_of_a_file(settings):
    with pytest.raises(RecipeError) as in_a_file:
        load_recipe(write("r.yaml", "".join(f"{k}: {v}" for k, v in settings.items())))
    with pytest.raises(RecipeError) as in_python:
        Recipe(**PLACES, **settings)
    assert str(in_a_file.value) == f"r.yaml: {in_python.value}"
    assert isinstance(in_python.value, pydantic.ValidationError)


def test_every_form_of_a_recipe_takes_overrides():
    settings = PLACES | {"preset": "repa-256", "image": {"flip": True}}
    file = write("r.yaml", "preset: repa-256\nimage: {flip: true}")
    expected = Recipe(**settings | {"image": {"flip": True, "size": 64}})
    for recipe in (file, str(file), settings, Recipe(**settings)):
        assert as_recipe(recipe, {"image": {"size": 64}}) == expected
    assert as_recipe(None, settings) == as_recipe(file) == as_recipe(Recipe(**settings))
    with pytest.raises(RecipeError, match="Give a path, a mapping or a Recipe"):
        as_recipe(["r.yaml"])


@pytest.mark.parametrize("old", ["mar-256", "stable-audio"])
@pytest.mark.parametrize("new", [None, "sdxl-buckets", "mar-256"])
def test_a_new_preset_replaces_only_what_the_old_one_gave(old, new):
    file = write("project/r.yaml", f"preset: {old}\nprecision: tf32\nvae:\n")
    recipe = as_recipe(as_recipe(file), {"batch_size": 2})
    assert as_recipe(recipe, {"preset": new}) == as_recipe(file, {"preset": new, "batch_size": 2})


def test_overrides_keep_what_a_copy_changed():
    recipe = Recipe(preset="repa-256", **PLACES).model_copy(update={"storage": "float16"})
    assert as_recipe(recipe, {"limit": 1}).storage == "float16"


def test_overriding_paths_start_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    overrides = {"store": Path("s"), "source": ["a", "${DATA}/b", "s3://bucket/c"]}
    recipe = as_recipe(write("project/r.yaml", "label_map: map.csv"), overrides)
    assert recipe.source == (str(tmp_path / "a"), "/data/b", "s3://bucket/c")
    assert (recipe.store, recipe.label_map) == (f"{tmp_path}/s", f"{tmp_path}/project/map.csv")


def test_exponents_are_numbers_in_a_factorys_args_unless_quoted():
    args = "{eps: 1e-5, deep: {steps: [1.5e3]}, text: '1e-5', commit: 12e4567}"
    text = f"split: 1e-4\nvae: {{factory: 'm:f', args: {args}, scaling_factor: 1.5e1}}"
    recipe = as_recipe(write("r.yaml", text))
    expected = {"eps": 1e-5, "deep": {"steps": [1500]}, "text": "1e-5", "commit": "12e4567"}
    assert (recipe.vae.args, recipe.vae.scaling_factor, recipe.split) == (expected, 15, "1e-4")


def test_the_repr_shows_what_was_given():
    recipe = Recipe(preset="repa-256", source="/in", store="/out", image={"size": 64})
    assert repr(recipe) == (
        "Recipe(preset='repa-256', source='/in', store='/out', image={'size': 64})"
    )


def test_the_docstring_has_every_key():
    assert [key for key in Recipe.model_fields if f"    {key}: " not in Recipe.__doc__] == []
