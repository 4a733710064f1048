"""A recipe's `views` override keys of `image`, and `vae: none` differs from `vae: null`."""

import pytest

from latent_assets.errors import RecipeError
from latent_assets.recipe import Recipe, as_recipe
from latent_assets_tests.recipe.test_loading import MINIMAL, load


def images(recipe):
    return {view: own.image for view, own in recipe.by_view().items()}


def test_a_view_follows_the_rest_of_image_through_presets_and_overrides(tmp_path):
    recipe = load(tmp_path, MINIMAL + "preset: mar-256\nviews: {512: {size: 512}}")
    changed = as_recipe(recipe, {"image": {"crop": "bicubic"}, "views": {"s": {"size": 64}}})
    found = {view: (i.size, i.crop, i.flip, i.decode) for view, i in images(changed).items()}
    sizes = {"": 256, "512": 512, "s": 64}
    assert found == {view: (size, "bicubic", True, "plain") for view, size in sizes.items()}
    assert images(Recipe.model_validate(changed.recorded())) == images(changed)
    assert as_recipe(changed, {"views": []}).views is None


def test_only_a_view_with_buckets_inherits_the_keys_of_buckets(tmp_path):
    views = "views: {square: {crop: adm}, small: {size: 512}}"
    found = images(load(tmp_path, MINIMAL + f"preset: sdxl-buckets\n{views}"))
    assert (found["square"].step, found["small"].step) == (None, 64)


@pytest.mark.parametrize("empty", ["", "views:", "views: {}", "views: []"])
def test_a_recipe_without_views_is_recorded_without_the_key(tmp_path, empty):
    assert "views" not in load(tmp_path, MINIMAL + empty).recorded()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("views: [512]", r"views is \[512\], but should name each view"),
        ("views: {size: 512}", "views has `size` in the place of a view's name"),
        ("views: {large: 512}", "views.large is 512, but should hold keys of `image`"),
        ("views: {large: }", "views.large is empty"),
        ("views: {large: {sise: 512}}", "views.large has an unknown key 'sise'. Did you mean"),
        ("views: {large: {size: 0}}", "views.large.size is 0"),
        (
            "views: {large: {step: 64}}",
            "views.large has step, which is for `crop: bucket` or `crop",
        ),
        ("views: {a/moments: {size: 8}}", "views has the name 'a/moments'"),
        ("views: {..: {size: 8}}", "views has the name"),
        (f"views: {{{'a' * 32}: {{size: 8}}}}", "Use up to 30 letters"),
        ("views: {on: {size: 8}}", "YAML reads as True. Put it in quotes"),
        ("views: {Big: {size: 8}, big: {size: 16}}", "has both 'Big' and 'big'"),
        ("audio: {}\nviews: {a: {size: 8}}", "has `views` and `audio`"),
        ("cache_format: npz\nviews: {a: {size: 8}}", "has `views` and `cache_format`"),
        ("vae: none", "there is nothing to encode"),
        ("vae: none\ncache_format: npz", "Name the VAE that made them"),
        ("vae: none\ntext: {name: t, model: t}\nviews: {a: {size: 8}}", "neither a VAE nor"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, MINIMAL + text)


@pytest.mark.parametrize("word", ["none", "None", "false"])
def test_none_takes_the_presets_vae_away_for_good(tmp_path, caplog, word):
    recipe = load(tmp_path, MINIMAL + f"preset: repa-256\nvae: {word}")
    again = as_recipe(recipe, {"batch_size": 2}), Recipe.model_validate(recipe.recorded())
    assert [each.vae for each in (recipe, *again)] == [None] * 3
    assert recipe.recorded()["vae"] == "none"
    assert not caplog.text
    assert as_recipe(recipe, {"vae": None}).vae is None
    assert as_recipe(recipe, {"vae": {"model": "builtin:tiny"}}).vae.model == "builtin:tiny"


@pytest.mark.parametrize(
    ("text", "overrides", "model"),
    [
        ("vae: null\nstrict: true", {}, "stabilityai/sd-vae-ft-mse"),
        ("preset: flux-buckets\nvae:", {}, "black-forest-labs/FLUX.1-schnell"),
        ("", {"vae": None}, "stabilityai/sd-vae-ft-mse"),
        ("vae: {model: builtin:tiny}", {"vae": None}, "builtin:tiny"),
    ],
)
def test_null_keeps_the_vae_and_warns_once(tmp_path, caplog, text, overrides, model):
    (tmp_path / "recipe.yaml").write_text(MINIMAL + text)
    recipe = as_recipe(tmp_path / "recipe.yaml", overrides)
    assert as_recipe(recipe, {"batch_size": 2}).vae.model == model
    assert caplog.text.count("write `vae: none`") == 1
