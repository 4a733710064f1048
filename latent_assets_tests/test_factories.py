"""A user's own VAE, tokenizer or encoder runs through a recipe's `factory`."""

import json
import os
import shutil
import sys
import textwrap
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.nn import functional

from latent_assets import LatentDataset, run
from latent_assets.errors import FactoryError, ModelError, RecipeError
from latent_assets.models import find_feature_model, find_vae
from latent_assets.recipe import Recipe, as_recipe
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import REPOSITORY, Project, call, encoded, picture, tool
from latent_assets_tests.models.gpu_stand_ins import LikeAGpu
from latent_assets_tests.models.running import crops, encoder, run_model, vae

MODULE = """\
import torch
from torch.nn import functional as F
{top}

class Net(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(gain)

    def forward(self, x):
        z = F.avg_pool2d(x, 8) * self.gain
        return {returns}
{members}

def make(path):
    net = Net(torch.load(path))
    {then}
    return net
"""
MINE = {"factory": "my_models:make", "args": {"path": "w.pt"}, "files": ["w.pt"]}
CODES = "(z[:, 0] * 1000).long() + 70000"


def write_model(folder, returns="z", top="", members="", then="", gain=2.0):
    folder.mkdir(parents=True, exist_ok=True)
    members = textwrap.indent(members, "    ")
    source = MODULE.format(returns=returns, top=top, members=members, then=then)
    (folder / "my_models.py").write_text(source)
    torch.save(torch.tensor(gain), folder / "w.pt")


def pooled(images, gain=2.0):
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    return (functional.avg_pool2d(pixels, 8) * gain).numpy()


def expected_of(project, keys):
    return pooled([reference.adm_crop(project.files[key], 32) for key in keys])


def vae_in(folder, strict=False, **settings):
    section = MINE | {"folder": folder} | settings
    return find_vae(Recipe(source="a", store="/b", vae=section).vae, 32, strict=strict)


def means_of(model):
    return run_model(model, crops(32)).values[:, :3]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def mine(tmp_path):
    project = Project(tmp_path / "project", "")
    project.settings["vae"] = MINE
    write_model(project.folder)
    return project


@pytest.mark.parametrize(
    ("returns", "log_variance"),
    [
        ("z", -30),
        ("z, torch.full_like(z, -4)", -4),
        ("Output(latent_dist=Output(mean=z, logvar=torch.full_like(z, -4)))", -4),
    ],
)
def test_latents_are_stored_as_moments(mine, returns, log_variance, caplog):
    write_model(mine.folder, returns, top="from types import SimpleNamespace as Output")
    assert mine.run() == (10, 0)
    store = mine.open()
    moments, conventions = store.read("moments", range(10)), store.column("moments").conventions
    np.testing.assert_allclose(moments[:, :3], expected_of(mine, store.keys), atol=1e-5)
    assert (moments[:, 3:] == log_variance).all()
    assert conventions.get("deterministic", False) == (returns == "z")
    facts = [conventions[key] for key in ("model", "downsampling", "latent_channels")]
    assert facts == ["my_models:make", 8, 3]
    np.testing.assert_allclose(LatentDataset(mine.store)[0]["latents"], moments[0, :3], atol=0.7)
    assert "WARNING" not in caplog.text
    assert mine.run(vae=MINE | {"scaling_factor": 0.5}) == (0, 0)
    assert mine.open().column("moments").conventions["scaling_factor"] == 0.5


@pytest.mark.parametrize(
    ("returns", "shape", "dimensions"),
    [
        (CODES, (4, 4), ["height", "width"]),
        (f"({CODES}).flatten(1).int()", (16,), ["token"]),
        ("(z * 1000).long() + 70000", (3, 4, 4), ["codebook", "height", "width"]),
    ],
)
def test_codes_are_stored_as_they_are(mine, returns, shape, dimensions):
    write_model(mine.folder, returns)
    assert mine.run(storage="float16") == (10, 0)
    store = mine.open()
    codes, column = store.read("moments", range(10)), store.column("moments")
    assert (codes.shape[1:], column.dtype, column.dimensions) == (shape, "int32", dimensions)
    expected = expected_of(mine, store.keys)[:, 0].reshape(10, 16) * 1000 + 70000
    np.testing.assert_allclose(codes.reshape(10, -1)[:, :16], expected, atol=1.01, rtol=0)
    stats = store.stats("latents")
    np.testing.assert_allclose([*stats.mean, *stats.std], [codes.mean(), codes.std()])
    assert np.array_equal(LatentDataset(mine.store)[3]["latents"], codes[3])


@pytest.mark.parametrize("storage", ["float32", "int8"])
@pytest.mark.parametrize("returns", ["z.flatten(2).mT", "z.flatten(2).mT.flatten(1)"])
def test_features_get_their_own_copy_of_the_pixels(mine, vae_folder, returns, storage):
    write_model(mine.folder, f"(x.zero_(), {returns})[1]")
    entry = MINE | {"pixel_range": [0, 1], "storage": storage}
    features = [entry | {"name": "a"}, entry | {"name": "b"}]
    assert mine.run(vae={"model": str(vae_folder)}, features=features) == (10, 10)
    store = mine.open()
    expected = (expected_of(mine, store.keys) / 2 + 1).transpose(0, 2, 3, 1).reshape(10, -1)
    found = store.read("features/b", range(10)).reshape(10, -1)
    np.testing.assert_allclose(found, expected, atol=1e-2 if storage == "int8" else 1e-5)


@pytest.mark.parametrize("returns", ["z", CODES])
def test_buckets(mine, returns):
    write_model(mine.folder, returns)
    (mine.source / "dog/wide.png").write_bytes(encoded(picture(0).resize((128, 32)), "PNG"))
    assert mine.run(image={"size": 64, "crop": "bucket"}) == (11, 0)
    assert mine.by_key()["dog/wide.png"].shape[-2:] == (4, 16)


def test_what_encodes_again_within_one_process(mine):
    def edit(name, old, new):
        path = mine.folder / name
        before = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # A .pyc would look current.

    def gain():
        return round(float(mine.by_key()["cat/0.jpg"][0, 0, 0] / unit))

    (mine.folder / "parts").mkdir()
    (mine.folder / "parts/a.py").write_text("from .b import K")
    (mine.folder / "parts/b.py").write_text("K = 1")
    write_model(
        mine.folder, "z * self.k() * 1", members="def k(self):\n  from parts import a\n  return a.K"
    )
    unit = expected_of(mine, ["cat/0.jpg"])[0, 0, 0, 0] / 2
    assert (mine.run(), mine.run(), gain()) == ((10, 0), (0, 0), 2)
    edit("my_models.py", "* 1", "* 3")
    assert (mine.run(), gain()) == ((10, 0), 6)
    edit("parts/b.py", "1", "5")
    assert (mine.run(), gain()) == ((10, 0), 30)
    torch.save(torch.tensor(1.0), mine.folder / "w.pt")
    assert (mine.run(), gain()) == ((10, 0), 15)
    (mine.folder / "unrelated.py").write_text("raise SystemExit")
    assert mine.run() == (0, 0)
    assert not {"my_models", "parts"} & sys.modules.keys()


def test_the_fingerprint_has_no_path_and_covers_folders_and_args(tmp_path):
    def settings_in(folder, **args):
        return vae_in(
            folder, args={"path": folder / "w/w.pt"} | args, files="w"
        ).description.settings

    write_model(tmp_path / "a/w")
    source = (tmp_path / "a/w/my_models.py").read_text().replace("(path):", "(path, n=0):")
    (tmp_path / "a/my_models.py").write_text(source)
    before = settings_in(tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert settings_in(moved) == before != settings_in(moved, n=1)
    (moved / "w/config.json").write_text("{}")
    assert settings_in(moved)["weights"] != before["weights"]


def test_modules_of_one_name_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_models", hosts := ModuleType("my_models"))
    write_model(tmp_path / "a")
    write_model(tmp_path / "b", "-z")
    first, second = vae_in(tmp_path / "a"), vae_in(tmp_path / "b")
    np.testing.assert_allclose(means_of(first), pooled(crops(32)), atol=1e-5)
    np.testing.assert_allclose(means_of(second), -pooled(crops(32)), atol=1e-5)
    assert sys.modules["my_models"] is hosts


def test_a_module_on_pythons_path_is_found_and_followed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "library")
    write_model(tmp_path)
    (tmp_path / "my_models.py").unlink()
    for sign in (1, -1):
        write_model(tmp_path / "library", f"{sign} * z")
        np.testing.assert_allclose(means_of(vae_in(tmp_path)), sign * pooled(crops(32)), atol=1e-5)


@pytest.mark.parametrize("entry", ["'third_party'", "os.path.dirname(__file__) + '/third_party'"])
def test_a_package_in_a_subfolder_must_be_listed(tmp_path, monkeypatch, caplog, entry):
    monkeypatch.setattr(sys, "path", list(sys.path))
    package = tmp_path / "third_party/vendored"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("K = 1")
    top = f"import os, sys; sys.path.insert(0, {entry}); from vendored import K"
    write_model(tmp_path, "z * K", top=top)
    listed = {"files": ["w.pt", "third_party"]}
    try:
        vae_in(tmp_path, **listed).load()
        assert caplog.messages == []
        vae_in(tmp_path).load()
        assert f"imports {package} as a library, which its fingerprint does not" in caplog.text
        (package / "__init__.py").write_text("K = 22")
        with pytest.raises(ModelError, match=r"vendored has changed .* Start Python again"):
            vae_in(tmp_path, **listed)
    finally:
        del sys.modules["vendored"]


def test_an_installed_class_is_a_factory(tmp_path):
    model = vae_in(tmp_path, factory="torch.nn:AvgPool2d", args={"kernel_size": 8}, files=[])
    np.testing.assert_allclose(means_of(model), pooled(crops(32), gain=1), atol=1e-5)


def test_a_diffusers_vae_gives_what_it_gives_as_a_model(tmp_path, vae_folder, caplog):
    (tmp_path / "my_models.py").write_text("""import diffusers
class Encoder(diffusers.AutoencoderKL):
    forward = diffusers.AutoencoderKL.encode
def make(path):
    return Encoder.from_pretrained(path)""")
    own = vae_in(tmp_path, args={"path": vae_folder}, files=[vae_folder])
    found, expected = (run_model(model, crops(32)).values for model in (own, vae(vae_folder)))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    latents = np.split(found[0], 2)[0]
    decoded = vae(vae_folder).load_decoder()(latents)
    np.testing.assert_allclose(own.load_decoder()(latents), decoded, atol=1e-4)
    assert "my_models" not in caplog.text


def test_what_is_loaded_is_what_was_described(tmp_path):
    write_model(tmp_path)
    model = vae_in(tmp_path)
    write_model(tmp_path, "-z")
    np.testing.assert_allclose(means_of(model), pooled(crops(32)), atol=1e-5)
    write_model(tmp_path, gain=3.0)
    with pytest.raises(ModelError, match="changed during the run"):
        model.load()


def test_a_pickled_module_in_training_mode_is_evaluated(tmp_path, caplog):
    again = "import pickle; net = pickle.loads(pickle.dumps(net)).half().train()"
    write_model(tmp_path, "F.dropout(z, training=self.training)", then=again)
    np.testing.assert_allclose(means_of(vae_in(tmp_path)), pooled(crops(32)), atol=1e-5)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("model", "settings", "warning"),
    [
        ({}, {"files": []}, "w.pt, which is not in `files`"),
        ({"returns": "z + torch.randn_like(z)"}, {}, "other values each time"),
        ({"returns": "z - z.mean(0)"}, {}, "would depend on the batch size"),
        ({"then": "net.gain.data.normal_()"}, {}, "weights that are drawn at random"),
        ({"returns": "z, z.exp()"}, {}, "must be the log-variance"),
        ({"returns": "x"}, {}, "looks like a reconstruction"),
        ({"top": "__import__('hidden')"}, {}, "hidden.py in a way that its source does not show"),
    ],
)
def test_a_silent_mistake_is_warned_of_or_refused(tmp_path, caplog, model, settings, warning):
    write_model(tmp_path, **model)
    (tmp_path / "hidden.py").touch()
    for _ in range(2):
        caplog.clear()
        vae_in(tmp_path, **settings).load()
        assert warning in caplog.text
        assert "other weights" not in caplog.text
    with pytest.raises(ModelError, match=f"`strict` is set.*{warning}"):
        vae_in(tmp_path, strict=True, **settings).load()


def test_random_weights_are_the_same_everywhere_and_the_callers_generator_is_kept(tmp_path):
    write_model(tmp_path, then="net.gain.data.normal_()")
    before = torch.get_rng_state()
    first = means_of(vae_in(tmp_path))
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1)
    assert np.array_equal(first, means_of(vae_in(tmp_path)))


def test_weights_that_change_unlisted_are_noticed_on_loading(tmp_path, caplog):
    for gain in (2.0, 3.0):
        write_model(tmp_path, gain=gain)
        vae_in(tmp_path, files=[]).load()
        assert ("has other weights than when it was first run" in caplog.text) == (gain == 3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"returns": "z.flatten(1)"}, r"returned float32 \(2, 48\) for images \(2, 3, 32, 32\)"),
        ({"returns": "z, z, z"}, "returned a tuple of float32 .* a pair of mean"),
        ({"returns": "z, z.sum()"}, "but must return latents"),
        ({"returns": "{'sample': z}"}, "returned a dict with sample"),
        ({"returns": "z.squeeze()"}, r"returned float32 \(3, 4, 4\) for images \(1,"),
        ({"then": "return net.state_dict()"}, "must return a torch.nn.Module"),
    ],
)
def test_a_wrong_result_is_explained(tmp_path, model, message):
    write_model(tmp_path, **model)
    with pytest.raises(ModelError, match=message):
        vae_in(tmp_path)


def test_a_feature_map_is_explained(mine):
    recipe = as_recipe(mine.recipe_file(features=[MINE | {"name": "a"}]))
    with pytest.raises(ModelError, match=r"must return floats \(B, tokens, C\) or \(B, C\)"):
        find_feature_model(recipe.features[0], 32)


@pytest.mark.parametrize(
    ("returns", "message"),
    [
        ("z[:, :, : 4 if len(z) < 3 else 2]", "The shape may follow only the image's"),
        ("z.long() + 2**40", "codes that do not fit in 32 bits"),
    ],
)
def test_every_batch_is_checked(tmp_path, returns, message):
    write_model(tmp_path, returns)
    with pytest.raises(ModelError, match=message):
        run_model(vae_in(tmp_path), crops(32, 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"factory": "absent:make"}, "module absent is not installed, and there is no .*absent.py"),
        ({"factory": "my_models:mak"}, "defines no mak"),
        ({"factory": "my_models.make"}, "Write MODULE:FUNCTION"),
        ({"factory": "my_models.py:make"}, "Write MODULE:FUNCTION"),
        ({"factory": "__main__:make"}, "Move the function out of the script, notebook"),
        ({"factory": lambda: None}, "Move the function out"),
        ({"model": "a/b"}, "both `model` and `factory`"),
        ({"attention": "none"}, "has attention, which is not for a `factory`"),
        ({"factory": None}, "has args, which is only for a `factory`"),
        ({"files": ["/"]}, "has the store inside /"),
        ({"files": ["absent.pt"]}, "absent.pt, but there is no such file"),
        ({"pixel_range": [1, 0]}, "Give the value of black"),
    ],
)
def test_a_wrong_recipe_is_explained(tmp_path, settings, message):
    write_model(tmp_path)
    with pytest.raises((RecipeError, ModelError), match=message):
        vae_in(tmp_path, **settings)


def test_a_factory_replaces_a_presets_model_and_is_recorded(mine):
    recipe = as_recipe(mine.recipe_file(preset="kdiffusion-512"))
    assert Recipe.model_validate(recipe.recorded()).vae == recipe.vae
    assert as_recipe(recipe, {"limit": 1}).vae == recipe.vae
    assert as_recipe(recipe, {"vae": {"model": "a/b"}}).vae.factory is None
    plain = Recipe(source="a", store="b", preset="repa-256").recorded()
    assert plain["features"][0].keys() == {"name", "model", "weights", "storage", "input_size"}
    assert not plain["vae"].keys() & {"factory", "args", "files", "folder"}


FAULTS = {
    "import": {"top": "1 / 0"},
    "call": {"then": "1 / 0"},
    "forward": {"returns": "1 / 0"},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_exception_shows_the_users_traceback(mine, fault):
    write_model(mine.folder, **FAULTS[fault])
    with pytest.raises(FactoryError) as raised:
        vae_in(mine.folder)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    result = invoke("run", mine.recipe_file())
    assert result.exit_code == 1
    assert f'\n  File "{mine.folder}/my_models.py", line' in result.stderr
    assert result.stderr.count('File "') == 1


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cpu,cpu", marks=pytest.mark.slow)])
def test_an_exception_on_real_batches_shows_the_users_traceback(mine, devices):
    write_model(mine.folder, "z if len(z) < 3 else 1 / 0")
    result = invoke("run", mine.recipe_file(devices=devices))
    assert result.exit_code == 1
    assert f'\n  File "{mine.folder}/my_models.py", line 12, in forward\n' in result.stderr


def test_an_exception_on_real_batches_is_chained(mine):
    write_model(mine.folder, "z if len(z) < 3 else 1 / 0")
    with pytest.raises(FactoryError) as raised:
        mine.run()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(FactoryError) as raised:
        run(mine.recipe_file(), progress=False)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.slow
def test_what_a_factory_prints_in_a_worker_stays_out_of_the_json(mine):
    write_model(mine.folder, then="print('Restored', flush=True)")
    result = call(tool("latent-assets"), "run", mine.recipe_file(devices="cpu,cpu"), "--json")
    assert json.loads(result.stdout)["complete"]


@pytest.mark.slow
def test_worker_processes_store_the_same(mine):
    write_model(mine.folder, then="net.gain.data.normal_()")
    mine.run()
    alone = mine.by_key()
    shutil.rmtree(mine.store)
    assert mine.run(devices="cpu,cpu") == (10, 0)
    np.testing.assert_equal(mine.by_key(), alone)


@pytest.mark.parametrize(
    ("returns", "precision", "used", "warning"),
    [
        ("z", "auto", "float16", ""),
        ("z.view(-1).view(z.shape) * x.view(-1)[0].sign().abs()", "auto", "float16", ""),
        ("(z + 1000) - 1000", "auto", "tf32", "no faster form is within"),
        ("z @ torch.eye(4)", "auto", "tf32", "cannot run in float16"),
        (CODES, "auto", "float32", ""),
        (CODES, "bfloat16", "bfloat16", "of an image's codes"),
    ],
)
def test_the_precision_is_checked(tmp_path, caplog, returns, precision, used, warning):
    write_model(tmp_path, returns)
    batch = encoder(vae_in(tmp_path), precision, device=LikeAGpu())(crops(32))
    assert batch.precision == used
    assert warning in caplog.text if warning else not caplog.text


def test_a_module_with_weight_norm_runs_in_half_precision(tmp_path):
    normed = "net.extra = torch.nn.utils.weight_norm(torch.nn.Linear(1, 1))"
    write_model(tmp_path, then=normed, top="import warnings; warnings.simplefilter('ignore')")
    assert encoder(vae_in(tmp_path), "auto", device=LikeAGpu())(crops(32)).precision == "float16"


def test_a_module_that_cannot_be_copied_runs_as_it_is(tmp_path):
    write_model(tmp_path, then="import threading; net.lock = threading.Lock()")
    encode = encoder(vae_in(tmp_path), "auto", device=LikeAGpu(), compile="auto", samples=10**9)
    np.testing.assert_allclose(encode(crops(32)).values[:, :3], pooled(crops(32)), atol=1e-5)
    with pytest.raises(FactoryError, match="copying the module of my_models:make failed"):
        run_model(vae_in(tmp_path), crops(32), "bfloat16")


def test_the_module_can_be_compiled(tmp_path, graphs):
    write_model(tmp_path)
    batch = encoder(vae_in(tmp_path), compile=True)(crops(32))
    assert (len(graphs), batch.usage.forms[0].fast_path) == (1, "torch.compile")


def test_the_decoder_is_the_modules_decode(tmp_path):
    write_model(tmp_path)
    with pytest.raises(ModelError, match="has no `decode` method"):
        vae_in(tmp_path).load_decoder()
    write_model(tmp_path, members="def decode(self, z):\n  return z / self.gain")
    decoded = vae_in(tmp_path).load_decoder()(np.full((3, 4, 4), 1, np.float16))
    assert np.array_equal(decoded, np.full((3, 4, 4), 0.75))


def test_only_encoding_imports_the_module(mine):
    write_model(mine.folder, CODES, top="import os; assert 'FORBIDDEN' not in os.environ")
    recipe = mine.recipe_file(features=[{"name": "a", "factory": "my_models:Flat"}])
    with (mine.folder / "my_models.py").open("a") as file:
        file.write("Flat = torch.nn.Flatten")
    assert as_json("run", recipe)["encoded"] == {"vae_moments": 10, "encoder_features": 10}
    script = f"""import sys
from latent_assets.cli.commands import app
for command in "plan", "run":
    assert not app([command, "{recipe}"], standalone_mode=False)
assert "torch" not in sys.modules
for command in "status", "verify", "gc":
    assert not app([command, "{mine.store}"], standalone_mode=False)
import latent_assets; latent_assets.LatentDataset("{mine.store}")[0]"""
    result = call(sys.executable, "-c", script, FORBIDDEN=1)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_example(tmp_path):
    folder = shutil.copytree(REPOSITORY / "examples/own_tokenizer", tmp_path / "example")
    for command in (
        (sys.executable, folder / "fit.py"),
        (tool("latent-assets"), "run", folder / "recipe.yaml", "--json"),
        (sys.executable, folder / "read.py"),
    ):
        result = call(*command, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        if "--json" in command:
            assert json.loads(result.stdout)["complete"]
    assert result.stdout == "torch.int64 (4, 1024)\n"
    model, (image,) = find_vae(as_recipe(folder / "recipe.yaml").vae, 128), crops(128, 1)
    decoded = model.load_decoder()(run_model(model, [image]).values[0])
    assert np.square(decoded.transpose(1, 2, 0) - image / 255).mean() < 10 ** (-20 / 10)
