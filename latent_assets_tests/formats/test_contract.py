"""These tests hold for every format in the table."""

import json
import shutil

import pytest

import latent_assets as la
from latent_assets.formats import FORMATS
from latent_assets.recipe import PRESETS
from latent_assets.store import Store
from latent_assets_tests.datasets import contents
from latent_assets_tests.formats.test_exporting import export

SAMPLED = ("safetensors", "sa1b-npy", "webdataset", "kohya", "lightningdit")


@pytest.fixture(params=FORMATS)
def case(request):
    stores = {"audio-npy": "sounds", "sa1b-npy": "archives", "kohya": "sdxl", "musubi": "qwen"}
    return request.getfixturevalue(stores.get(request.param, "images")), request.param


def test_the_seed_decides_every_byte(case, tmp_path):
    def files(seed):
        export(*case, tmp_path / "out", "--seed", seed)  # A trainer's config names its folder.
        found = contents(tmp_path)
        shutil.rmtree(tmp_path / "out")
        return {path: data for path, data in found.items() if path.stem != "latent-assets"}

    first = files(1)
    assert first == files(1)
    assert (first != files(2)) == (case[1] in SAMPLED)


def test_a_failure_midway_leaves_nothing(case, tmp_path, monkeypatch):
    def read(store, column, rows):
        rows_read.update(rows)
        if len(rows_read) > 2:
            assert not (tmp_path / "out").exists()
            raise OSError(28, "No space left on device")
        return real(store, column, rows)

    real, rows_read = Store.read, set()
    monkeypatch.setattr(Store, "read", read)
    assert "No space" in export(*case, tmp_path / "out", exit_code=1)["error"]
    assert list(tmp_path.iterdir()) == []


def test_an_earlier_export_is_neither_mixed_in_nor_replaced(case, tmp_path):
    export(*case, tmp_path)
    before = contents(tmp_path)
    assert "was left as it is" in export(*case, tmp_path, "--seed", 1, exit_code=1)["error"]
    assert contents(tmp_path) == before


def test_every_sample_is_counted_and_listed_once(case, tmp_path):
    project, format = case
    events, keys = [], project.open().keys
    report = la.export(project.store, format, tmp_path, progress=events.append)
    assert (report.samples, report.left_out) == (len(keys), 0)
    assert [event.samples for event in events] == list(range(len(keys) + 1))
    manifest = json.loads((report.path / "latent-assets.json").read_text())
    assert (manifest["format"], sorted(manifest["keys"])) == (format, sorted(keys))
    assert set(FORMATS[format].presets) <= set(PRESETS)


@pytest.mark.parametrize("format", FORMATS)
def test_a_tokenizers_codes_are_refused(codes, format, tmp_path):
    assert "integer codes" in export(codes, format, tmp_path / "out", exit_code=1)["error"]
    assert list(tmp_path.iterdir()) == []
