import pytest

from latent_assets.errors import RecipeError
from latent_assets.recipe import PRESETS, Recipe, as_recipe, load_recipe

PLACES = {"source": "in", "store": "out"}
SD, SDXL = "sd-vae-ft-mse", "stable-diffusion-xl-base-"
SCRIPTS = {
    "repa-256": (SD, "tf32", "float32"),
    "repa-512": (SD, "tf32", "float32"),
    "edm2-512": (SD, "tf32", "float32"),
    "mar-256": ("kl16.ckpt", "tf32", "float32"),
    "stable-audio": ("stable-audio-open-1.0", "tf32", "float16"),
    "sdxl-1024": (f"{SDXL}1.0", "tf32", "float16"),
    "kdiffusion-512": (f"{SDXL}0.9", "bfloat16", "float16"),
    "sdxl-buckets": (f"{SDXL}1.0", "auto", "float16"),
    "flux-buckets": ("FLUX.1-schnell", "auto", "float16"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_preset_keeps_its_scripts_choices_and_can_be_recorded(name):
    recipe = load_recipe(None, PLACES | {"preset": name})
    assert (recipe.vae.model.rpartition("/")[2], recipe.precision, recipe.storage) == SCRIPTS[name]
    assert recipe.audio or (recipe.image.decode == "plain") != name.endswith("-buckets")
    assert [f.name for f in recipe.features] == ["dinov2-vit-b"] * name.startswith("repa")
    assert Recipe.model_validate(recipe.recorded()).recorded() == recipe.recorded()


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_models_can_be_replaced_at_once(name, tmp_path):
    (tmp_path / "r.yaml").write_text(
        f"{{preset: {name}, preset_model: ./copy, source: a, store: b}}"
    )
    recipe = load_recipe(tmp_path / "r.yaml")
    assert {each.model for each in (recipe.vae, *recipe.text)} == {str(tmp_path / "copy")}
    assert Recipe.model_validate(recipe.recorded()).recorded() == recipe.recorded()
    other = as_recipe(recipe, {"preset_model": "a/b", "vae": {"model": "a/vae"}})
    assert [each.model for each in (other.vae, *other.text)] == ["a/vae"] + ["a/b"] * len(
        other.text
    )


def test_the_file_overrides_the_preset_and_options_override_both(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "preset: mar-256\nsource: a\nstore: b\nimage: {size: 64, crop: bicubic}\nvae:\n"
    )
    recipe = load_recipe(path, {"image": {"size": 32}})
    assert (recipe.image.size, recipe.image.crop, recipe.image.flip) == (32, "bicubic", True)
    assert recipe.vae.model == str(tmp_path / "kl16.ckpt")
    assert not load_recipe(path, {"preset": "repa-256"}).image.flip


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "repa256"}, "Did you mean 'repa-256'"),
        ({"preset_model": "a/b"}, "no `preset` whose models"),
        ({"preset": ["repa-256"]}, "there is no preset"),
        ({"preset": "stable-audio", "image": {"size": 64}}, "both `image` and `audio`"),
        ({"audio": {}, "features": ["dinov2-vit-s"]}, "take images only"),
        ({"cache_format": "audio-npy"}, "is for images"),
        ({"vae": {"pixel_range": [0, 255]}}, r"Use \[-1, 1\] or \[0, 1\]"),
        ({"image": {"step": 32}}, "step, which is for `crop: bucket` or `crop: kohya` or .* only"),
        ({"preset": "sdxl-buckets", "cache_format": "npz"}, "for square crops only"),
        ({"captions": False, "text": {"name": "t5", "model": "x"}}, "nothing to encode"),
        ({"store": "hf://datasets/a/b"}, "only s3:// will do"),
        ({"source": "hf://datasets/a"}, "has no OWNER/NAME"),
        ({"vae": {"latents_mean": [0]}}, "both or neither"),
        ({"vae": {"scaling_factor": 0}}, "greater than 0"),
    ],
)
def test_settings_that_contradict_each_other(settings, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(None, PLACES | settings)
