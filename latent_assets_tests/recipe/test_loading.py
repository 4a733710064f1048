import numpy as np
import pytest

from latent_assets.errors import RecipeError
from latent_assets.recipe import Recipe, load_recipe

MINIMAL = "source: data\nstore: out.zarr\n"
ALIASES = "split: [&a0 [x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]"
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(20)
)


def load(folder, text, encoding="utf-8", **overrides):
    (folder / "recipe.yaml").write_bytes(text.encode(encoding))
    return load_recipe(folder / "recipe.yaml", overrides)


def test_defaults(tmp_path):
    assert load(tmp_path, MINIMAL).model_dump(mode="json", exclude_none=True) == {
        "source": [str(tmp_path / "data")],
        "store": str(tmp_path / "out.zarr"),
        "shard_size": 4096,
        "image": {
            "size": 256,
            "crop": "adm",
            "flip": False,
            "decode": "corrected",
            "max_aspect": 4,
            "enlarge": True,
        },
        "vae": {
            "model": "stabilityai/sd-vae-ft-mse",
            "attention": "full",
            "pixel_range": [-1, 1],
            "cast_pixels_first": False,
        },
        "compile": "auto",
        "members": {},
        "columns": {},
        "features": [],
        "text": [],
        "precision": "auto",
        "storage": "float16",
        "compression": "none",
        "max_rejected": 0.1,
        "min_psnr": 15,
        "check_room": True,
        "check_inodes": True,
        "strict": False,
    }


def test_home_and_variables_expand(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("DATA", "/mnt/data")
    recipe = load(tmp_path, "source: ['${DATA}/a-{0..3}.tar', ../b]\nstore: ~/out.zarr\n")
    assert recipe.source == ("/mnt/data/a-{0..3}.tar", str(tmp_path.parent / "b"))
    assert recipe.store == "/home/user/out.zarr"


def test_a_model_is_a_path_only_if_it_looks_like_one_or_exists(tmp_path):
    (tmp_path / "my/vae").mkdir(parents=True)
    for given, expected in [
        ("my/vae", tmp_path / "my/vae"),
        ("./absent", tmp_path / "absent"),
        ("their/vae", "their/vae"),
    ]:
        assert load(tmp_path, f"{MINIMAL}vae: {{model: {given}}}").vae.model == str(expected)


def test_a_share_written_with_an_exponent(tmp_path):
    assert load(tmp_path, MINIMAL + "max_rejected: 1e-3").max_rejected == 0.001


def test_overrides_replace_single_fields(tmp_path):
    recipe = load(tmp_path, MINIMAL + "image: {size: 512, flip: true}", image={"size": 128})
    assert (recipe.image.size, recipe.image.flip) == (128, True)


def test_aliases_may_share_settings(tmp_path):
    texts = "text: [&first {name: a, model: x/y}, {<<: *first, name: b}]"
    assert [(t.name, t.model) for t in load(tmp_path, MINIMAL + texts).text] == [
        ("a", "x/y"),
        ("b", "x/y"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(tmp_path, encoding):
    recipe = load(tmp_path, "source: données\r\nstore: out.zarr\r\nimage:\r\n", encoding)
    assert recipe.source == (str(tmp_path / "données"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "shardsize: 3", "unknown key 'shardsize'. Did you mean 'shard_size'"),
        (MINIMAL + "image: {sise: 3}", "image has an unknown key 'sise'. Did you mean 'size'"),
        (MINIMAL + "image: {crop: middle}", "image.crop is 'middle', but should be 'adm'"),
        (MINIMAL + "image: {size: true}", "image.size is True, but should be a valid integer"),
        (MINIMAL + "image: 256", "image is 256, but should hold keys"),
        (MINIMAL + "shard_size: 0", "shard_size is 0, but should be greater"),
        (MINIMAL + "max_rejected: 10", "max_rejected is 10, but should be less"),
        (MINIMAL + "features: [a, a]", "two features named 'a'"),
        (MINIMAL + "features: [{name: ../x}]", "features.0.name is '../x'"),
        (MINIMAL + "store: other.zarr", "line 3: 'store' is given twice"),
        (MINIMAL + "image:\n\tsize: 8", "line 4: .* Use spaces"),
        ("source:\xa0data\nstore: s", "no-break space"),
        ("source: data", "store is missing"),
        ("source: []\nstore: s", "empty source"),
        ("source: ${NOT_SET_ANYWHERE}/a\nstore: s", "NOT_SET_ANYWHERE}, which is not set"),
        ("source: gs://bucket/a\nstore: s", "is a URL, but only s3://"),
        ("source: s3://bucket/a//b\nstore: s", "has '//'"),
        (MINIMAL + "label_map: s3://bucket/a.csv", "must be a local path"),
        (MINIMAL + "devices: gpu0", "devices has 'gpu0'"),
        (MINIMAL + "devices: [0, cuda:0]", "devices has cuda:0 twice"),
        (MINIMAL + "devices: 0\nray: auto", "both `devices` and `ray`"),
        (MINIMAL + "ray: head", "ray should be HOST:PORT"),
        (MINIMAL + "schedule: {cron: '@daily', timezone: Mars}", "timezone is 'Mars'"),
        ("", "is no recipe"),
        (MINIMAL + "image:\n\xa0\xa0size: 8", "line 4: there is a no-break space"),
        ("# a\xa0note\n" + MINIMAL + "a: [", r"line 4: .*stream end>'\.$"),
        (MINIMAL + "\x1a", "line 3: there is a control character"),
        (r'source: "C:\Users"', "line 1: .* forward slashes"),
        (r'source: "\UFFFFFFFF"', "no character"),
        ('x: !!int ""', "line 1: '' looks like"),
        ("x: !!map 5", "line 1: expected a mapping"),
        (MINIMAL + "split: 2024-13-01", "line 3: '2024-13-01' looks like a date"),
        (MINIMAL + "? [a]\n: b", "line 3: found unhashable key"),
        (MINIMAL + "image: {size: 100000}", "image.size is 100000, but should be less"),
        ('source: "D:\\0data"\nstore: s', "NUL character"),
        pytest.param(MINIMAL + "#" * 2**20, "over the limit of 1,048,576 bytes", id="large"),
        pytest.param("source: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param(MINIMAL + ALIASES, "with its aliases written out", id="aliases"),
        pytest.param(MINIMAL + MERGES, "with its aliases written out", id="merged aliases"),
        pytest.param(MINIMAL + "devices: &a [*a]", "nested too deeply", id="alias in itself"),
        pytest.param(MINIMAL + "devices: " + "[" * 101 + "]" * 101, "limit is 100", id="nested"),
    ],
)
def test_a_mistake_is_explained(tmp_path, text, message):
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, text)


def test_a_number_from_numpy_is_a_number():
    recipe = Recipe(source="s", store="s.zarr", batch_size=np.int64(4), image={"flip": np.True_})
    assert (recipe.batch_size, recipe.image.flip) == (4, True)


def test_a_later_size_replaces_a_resolution(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("{source: s, store: s.zarr, image: {crop: musubi, resolution: [960, 544]}}")
    assert load_recipe(path, {"image": {"flip": True}}).image.sides == (960, 544)
    assert load_recipe(path, {"image": {"size": 512}}).image.sides == (512, 512)
