import json

import numpy as np
import pytest

from latent_assets import LatentDataset, open_store
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import npy, write_files

MOMENTS = np.random.default_rng(0).uniform(0.1, 1, (8, 32, 32)).astype(np.float32)


def export(project, format, out):
    return as_json("export", project.store, "--format", format, "--out", out)["path"]


def import_cache(cache, format, store, *options, exit_code=0):
    arguments = "import", cache, "--format", format, "--store", store, "--num-workers", 0, *options
    return as_json(*arguments, exit_code=exit_code)


@pytest.mark.parametrize(
    ("fixture", "format", "name", "tolerance"),
    [
        ("images", "repa", "out", 1e-6),  # a float32 exponential and its logarithm
        ("images", "edm2", "out", 1e-6),
        ("images", "edm2", "out.zip", 1e-6),
        ("images", "npz", "out", 0),
        ("sounds", "audio-npy", "out", 0),
    ],
)
def test_export_then_import(request, tmp_path, fixture, format, name, tolerance):
    project = request.getfixturevalue(fixture)
    cache, model = export(project, format, tmp_path / name), project.settings["vae"]["model"]
    result = import_cache(cache, format, tmp_path / "store", "--vae-path", model)
    original, imported = project.open(), open_store(tmp_path / "store")
    assert (result["samples"], result["encoded"]["vae_moments"]) == (len(original), 0)
    assert imported.labels.tolist() == original.labels.tolist()
    assert imported.columns == ["moments", "moments_flip"][: 1 + (format == "npz")]
    for column in imported.columns:
        assert imported.column(column).conventions["imported"] == format
        for row in range(len(original)):
            found, expected = imported.read(column, [row]), original.read(column, [row])
            np.testing.assert_allclose(found, expected, rtol=tolerance, strict=True)
    if format in ("npz", "audio-npy"):
        found, expected = imported.stats("latents"), original.stats("latents")
        np.testing.assert_allclose((found.mean, found.std), (expected.mean, expected.std), 1e-9)


@pytest.mark.parametrize(
    ("preset", "pixel_range", "first_scale"),
    [("repa-256", [-1, 1], 0.18215), ("edm2-512", [0, 1], 0.5 / 4.17)],
)
def test_a_preset_says_what_made_a_cache_without_its_model(
    tmp_path, preset, pixel_range, first_scale
):
    cache = write_files(tmp_path / "cache", {"vae-sd/00000/a.npy": npy(MOMENTS[None])})
    import_cache(cache, "repa", store := tmp_path / "store", "--preset", preset)
    conventions = open_store(store).column("moments").conventions
    assert (conventions["model"], conventions["size"]) == ("stabilityai/sd-vae-ft-mse", 256)
    assert conventions["pixel_range"] == pixel_range
    raw, scaled = (LatentDataset(store, how)[0]["latents"][0] for how in ("none", "model"))
    assert (scaled.std() / raw.std()).item() == pytest.approx(first_scale)
    expected = np.concatenate([MOMENTS[:4], np.log(MOMENTS[4:] ** 2)])
    assert reference.worst_error(open_store(store).read("moments", [0]), [expected]) < 1e-6


def test_bad_files_are_rejected_and_shift_no_label(tmp_path):
    bad = {
        "0-other-size.npy": (npy(MOMENTS[:, :8, :8]), "not of the shape"),
        "1-cut.npy": (npy(MOMENTS)[:999], "cut short"),
        "2-log-variance.npy": (npy(-MOMENTS), "no standard deviation"),
        "3-nan.npy": (npy(MOMENTS * np.nan), "NaN"),
        "4-pickle.npy": (npy(np.array({})), "a pickle"),
    }
    good = {f"good-{n:02d}.npy": n for n in range(50)}
    files = {name: data for name, (data, _) in bad.items()} | dict.fromkeys(good, npy(MOMENTS))
    labels = json.dumps({"labels": [*dict.fromkeys(bad, 0).items(), *good.items()]}).encode()
    cache = write_files(tmp_path / "cache", files | {"dataset.json": labels})
    import_cache(cache, "edm2", tmp_path / "store", "--preset", "edm2-512")
    store = open_store(tmp_path / "store")
    assert dict(zip(store.keys, store.labels, strict=True)) == good
    assert all(reason in store.rejects[name] for name, (_, reason) in bad.items())


@pytest.mark.parametrize("format", ["safetensors", "sa1b-npy", "webdataset"])
def test_frozen_samples_are_refused_under_any_name(images, archives, tmp_path, format):
    export(archives if format == "sa1b-npy" else images, format, cache := tmp_path / "cache")
    for named in (format, "edm2"):
        result = import_cache(cache, named, tmp_path / "store", "--preset", "edm2-512", exit_code=2)
        assert "frozen samples, not moments" in result["error"]
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (MOMENTS[:4], ["--preset", "repa-256"], "frozen samples"),
        (MOMENTS, ["--preset", "mar-256"], "have (32, side, side)"),
        (MOMENTS, ["--preset", "stable-audio"], "is for audio"),
        (MOMENTS, [], "Give --preset or --vae-path"),
    ],
)
def test_a_cache_that_is_not_what_was_declared(tmp_path, array, options, message):
    cache = write_files(tmp_path / "cache", {"a.npy": npy(array)})
    assert (
        message in import_cache(cache, "repa", tmp_path / "store", *options, exit_code=2)["error"]
    )
    assert not (tmp_path / "store").exists()


def test_an_export_of_ours_tells_on_a_wrong_declaration(images, tmp_path, caplog):
    cache = export(images, "edm2", tmp_path / "cache")
    import_cache(cache, "edm2", tmp_path / "store", "--preset", "edm2-512")
    assert "gives the pixel_range as [-1, 1], not [0, 1]" in caplog.text
    assert ", not stabilityai/sd-vae-ft-mse" in caplog.text


def test_an_encoded_store_is_not_replaced(images, tmp_path):
    cache = write_files(tmp_path, {"a.npy": npy(MOMENTS)})
    result = import_cache(cache, "repa", images.store, "--preset", "repa-256", exit_code=1)
    assert "has encoded columns" in result["error"]
    assert images.open().version == 1
