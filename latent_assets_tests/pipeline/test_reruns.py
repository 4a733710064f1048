"""What a later run encodes, and what it leaves alone."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from latent_assets.media import decoding
from latent_assets_tests import reference
from latent_assets_tests.datasets import contents, encoded, jpeg, write_files, write_tar
from latent_assets_tests.seeded import edit_weights


@pytest.fixture
def done(project):
    assert project.run() == (10, 0)
    return project


def assert_equals_a_fresh_build(project):
    store, values = project.open(), project.by_key()
    project.store = project.folder / "fresh.zarr"
    project.run(store="fresh.zarr")
    fresh, fresh_values = project.open(), project.by_key()
    assert dict(zip(store.keys, store.labels, strict=True)) == dict(
        zip(fresh.keys, fresh.labels, strict=True)
    )
    assert (
        reference.worst_error([values[key] for key in fresh_values], list(fresh_values.values()))
        < 1e-4
    )
    np.testing.assert_allclose(store.stats("latents").std, fresh.stats("latents").std, rtol=1e-4)


def test_a_second_run_writes_nothing(done):
    before = contents(done.store)
    assert done.run(batch_size=7, num_workers=1) == (0, 0)
    assert contents(done.store) == before


def test_settings_outside_the_fingerprint_encode_nothing(done):
    assert done.run(shard_size=2, compression="zstd", max_rejected=0.5) == (0, 0)


def test_touching_or_moving_everything_encodes_nothing(done, vae_folder):
    shutil.move(done.source, done.folder / "moved")
    shutil.move(done.store, done.folder / "moved.zarr")
    shutil.copytree(vae_folder, done.folder / "copied-vae")
    for path in (done.folder / "moved").rglob("*.jpg"):
        os.utime(path, (0, 0))
    assert done.run(source="moved", store="moved.zarr", vae={"model": "copied-vae"}) == (0, 0)


def test_a_new_file_shifts_no_finished_work(done):
    before = contents(done.store)
    write_files(done.source, {"cat/!first.jpg": jpeg(50)})
    assert done.run() == (1, 0)
    assert done.open().keys == [*done.files, "cat/!first.jpg"]
    assert before.items() <= contents(done.store).items()
    assert_equals_a_fresh_build(done)


def test_a_changed_or_deleted_file_redoes_only_its_shard(done):
    write_files(done.source, {"cat/0.jpg": jpeg(50)})
    assert done.run() == (4, 0)
    (done.source / "dog/9.jpg").unlink()
    assert done.run() == (1, 0)
    assert_equals_a_fresh_build(done)


def test_a_new_class_renumbers_with_a_warning(done, caplog):
    write_files(done.source, {"ant/0.jpg": jpeg(50)})
    assert done.run() == (1, 0)
    assert "cat 0 → 1, dog 1 → 2" in caplog.text
    assert_equals_a_fresh_build(done)


def test_an_edited_label_encodes_nothing(project):
    for label, count in [(b"1", 1), (b"2", 0)]:
        write_tar(project.folder / "a.tar", {"x.jpg": jpeg(0), "x.cls": label})
        assert project.run(source="a.tar") == (count, 0)
        assert project.open().labels.tolist() == [int(label)]


@pytest.mark.parametrize(
    "change",
    [
        {"image": {"size": 40}},
        {"image": {"size": 32, "crop": "bilinear"}},
        {"image": {"size": 32, "decode": "plain"}},
        {"precision": "bfloat16"},
        {"storage": "float16"},
    ],
    ids=json.dumps,
)
def test_a_change_is_encoded_and_undoing_it_is_free(done, change):
    before = done.by_key()
    assert done.run(**change) == (10, 0)
    assert done.run() == (0, 0)
    np.testing.assert_equal(done.by_key(), before)


def test_a_weight_changed_in_place_is_encoded_and_a_new_scale_is_not(project, vae_folder):
    folder = shutil.copytree(vae_folder, project.folder / "vae")
    project.settings["vae"] = {"model": "vae"}
    project.run()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"scaling_factor": 2.0}))
    assert project.run() == (0, 0)
    assert project.open().column("moments").conventions["scaling_factor"] == 2.0
    edit_weights(folder, lambda tensors: tensors["quant_conv.bias"][0].add_(1e-3))
    assert project.run() == (10, 0)


def test_an_added_column_is_encoded_alone(done):
    assert done.run(features=["dinov2-vit-s"]) == (0, 10)
    results, _ = done.encode(image={"size": 32, "flip": True})
    assert {c.output.column.name: c.encoded for c in results["00000"].columns} == {
        "moments": 0,
        "moments_flip": 4,
    }


def test_rejects_are_tried_again_when_the_decoders_change(project, monkeypatch):
    write_files(project.source, {"cat/large.ppm": b"P5 400 400 255\n" + bytes(160_000)})
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "MAX_PIXELS", 100_000)
        project.run()
    assert list(project.open().rejects) == ["cat/large.ppm"]
    project.run()
    assert (len(project.open()), project.open().rejects) == (11, {})


def test_rejects_follow_the_decoding_mode(project):
    write_files(project.source, {"cat/depth.tif": encoded(Image.new("F", (9, 9), 300), "TIFF")})
    for decode, stored, encoded_now in [
        ("corrected", 10, 10),
        ("plain", 11, 11),
        ("corrected", 10, 0),
        ("plain", 11, 0),
    ]:
        assert project.run(image={"size": 32, "decode": decode}) == (encoded_now, 0)
        assert len(project.open()) == stored
