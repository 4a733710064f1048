"""What a later run encodes, and what it leaves alone."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from latent_assets.media.images import decoding
from latent_assets.media.images import modality as images
from latent_assets.sources import contract
from latent_assets.sources.loose import SourceFile
from latent_assets_tests import reference
from latent_assets_tests.datasets import contents, encoded, jpeg, spy, write_files, write_tar
from latent_assets_tests.seeded import edit_weights
from latent_assets_tests.views import same, view


@pytest.fixture
def done(project):
    assert project.run() == (10, 0)
    return project


def assert_equals_a_fresh_build(project):
    project.run(store="fresh.zarr")
    assert same(view(project.store), view(project.folder / "fresh.zarr"))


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


def test_an_overwritten_file_is_the_only_one_read_and_encoded(done):
    before = done.by_key()
    write_files(done.source, {"cat/1.jpg": jpeg(50)})
    with spy(SourceFile, "__call__") as read:
        assert done.run() == (1, 0)
    assert {call.args[0].path for call in read.call_args_list} == {str(done.source / "cat/1.jpg")}
    assert [k for k, row in done.by_key().items() if (row != before[k]).any()] == ["cat/1.jpg"]
    assert_equals_a_fresh_build(done)


def test_rows_and_statistics_follow_a_deletion_in_every_column(project):
    project.settings |= {"image": {"size": 32, "flip": True}, "features": ["dinov2-vit-s"]}
    project.settings["storage"] = "float16"
    project.run()
    columns = project.open().columns
    before = {column: project.by_key(column) for column in columns}
    (project.source / "cat/1.jpg").unlink()
    assert project.run() == (0, 0)

    rows = {}
    for column in columns:
        del before[column]["cat/1.jpg"]
        np.testing.assert_equal(project.by_key(column), before[column])
        rows[column] = np.array(list(before[column].values()), np.float64)
    latents, features = map(project.open().stats, ["latents", "features/dinov2-vit-s"])
    moments = np.concatenate([rows["moments"], rows["moments_flip"]])
    tokens = np.concatenate([rows["features/dinov2-vit-s"], rows["features_flip/dinov2-vit-s"]])
    np.testing.assert_allclose(
        (latents.mean, latents.std), reference.latent_statistics(moments), 1e-9
    )
    np.testing.assert_allclose(
        (features.mean, features.std), (tokens.mean((0, 1)), tokens.std((0, 1))), 1e-9
    )


def test_two_files_that_swap_names_encode_nothing(done):
    write_files(done.source, {"cat/0.jpg": jpeg(1), "cat/1.jpg": jpeg(0)})
    assert done.run() == (0, 0)
    assert_equals_a_fresh_build(done)


def test_an_edit_undone_beside_one_that_stays_encodes_nothing(done):
    for edit, count in [({"cat/0.jpg": 50}, 1), ({"cat/1.jpg": 51}, 1), ({"cat/0.jpg": 0}, 0)]:
        write_files(done.source, {name: jpeg(seed) for name, seed in edit.items()})
        assert done.run() == (count, 0)
    assert_equals_a_fresh_build(done)


def test_columns_that_lack_different_rows(done):
    mirrored = {"size": 32, "flip": True}
    done.run(image=mirrored)
    write_files(done.source, {"cat/0.jpg": jpeg(50)})
    done.run()
    write_files(done.source, {"cat/2.jpg": jpeg(51)})
    done.settings["image"] = mirrored
    assert [column.encoded for column in done.encode()[0]["00000"].columns] == [1, 2]
    assert_equals_a_fresh_build(done)


def test_a_changed_member_is_the_only_one_decoded_and_encoded(project):
    project.settings["source"] = "a.tar"
    write_tar(project.folder / "a.tar", project.files)
    project.run()
    write_tar(
        project.folder / "a.tar", dict(reversed(project.files.items())) | {"cat/4.jpg": jpeg(50)}
    )
    with spy(images, "decode_image") as decode:
        assert project.run() == (1, 0)
    assert {call.args[0] for call in decode.call_args_list} == {jpeg(50)}
    assert_equals_a_fresh_build(project)


def test_files_of_one_size_and_time_that_take_each_others_names(project):
    paths = [project.source / f"cat/{n}.jpg" for n in range(4)]
    for seed, path in enumerate(paths):
        path.write_bytes(jpeg(seed).ljust(50_000, b"\0"))
        os.utime(path, (1, 1))
    project.run()
    for old, new in zip(paths[1:], paths, strict=False):
        old.rename(new)
    assert project.run() == (0, 0)
    assert_equals_a_fresh_build(project)


@pytest.mark.usefixtures("blind_quick_check")
def test_only_rehashing_finds_an_edit_that_passes_the_quick_check(project):
    plain = {"size": 32, "decode": "plain"}
    project.run(image=plain)
    project.run()
    write_files(project.source, {"cat/1.jpg": jpeg(50)})
    assert project.run() == (0, 0)
    assert project.run(rehash=True) == (1, 0)
    assert project.run(rehash=True) == (0, 0)
    project.settings["image"] = plain  # whose last table has the old hash under the same stamp
    assert project.run() == (1, 0)
    assert_equals_a_fresh_build(project)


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
    assert {c.producer.column.name: c.encoded for c in results["00000"].columns} == {
        "moments": 0,
        "moments_flip": 4,
    }


@pytest.mark.parametrize(
    "limit",
    [
        (decoding, "MAX_PIXELS", 100_000),
        (contract, "MAX_SAMPLE_BYTES", 100_000),
        (decoding, "_available_formats", lambda: ("JPEG",)),
    ],
    ids=lambda limit: limit[1],
)
def test_rejects_are_tried_again_with_another_decoder_or_limit(project, monkeypatch, limit):
    write_files(project.source, {"cat/large.ppm": b"P5 400 400 255\n" + bytes(160_000)})
    with monkeypatch.context() as patch:
        patch.setattr(*limit)
        project.run()
    assert list(project.open().rejects) == ["cat/large.ppm"]
    with spy(SourceFile, "__call__") as read:
        assert project.run() == (1, 0)
    assert len({call.args[0].path for call in read.call_args_list}) == 1
    assert (len(project.open()), project.open().rejects) == (11, {})


def test_a_reject_is_tried_again_when_its_file_changes(project):
    write_files(project.source, {"cat/1.jpg": b""})
    assert project.run() == (9, 0)
    write_files(project.source, {"cat/1.jpg": jpeg(1)})
    assert project.run() == (1, 0)
    assert_equals_a_fresh_build(project)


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
