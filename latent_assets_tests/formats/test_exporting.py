"""Exports warn of unusual stores, and refuse those that a trainer could not use."""

import re
import shutil
import signal

import pytest

from latent_assets.formats.contract import Rows
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import jpeg, write_files, write_tar
from latent_assets_tests.formats import trainers
from latent_assets_tests.formats.conftest import MIRRORED


def export(project, format, out, *options, exit_code=0):
    arguments = "export", project.store, "--format", format, "--out", out, *options
    return as_json(*arguments, exit_code=exit_code)


@pytest.mark.parametrize("option", ["--output-dir", "--out-root"])
def test_another_size_or_model_only_warns(images, tmp_path, option):
    result = invoke("export", images.store, "--format", "edm2", option, tmp_path)
    assert result.exit_code == 0
    assert "100% 10 samples" in result.stderr
    for usual in ("has sd-vae-ft-mse", "size is 32, but", "pixel_range is [-1, 1], but"):
        assert usual in result.stderr


@pytest.mark.parametrize(
    ("fixture", "format", "out", "code", "message"),
    [
        ("images", "audio-npy", "out", 2, "holds images"),
        ("sounds", "npz", "out", 2, "holds audio"),
        ("images", "safetensor", "out", 2, "Did you mean 'safetensors'"),
        ("images", "repa", "out.zip", 2, "cannot read a zip"),
        ("archives", "npz", "out", 1, "image.flip: true"),
        ("archives", "repa", "out", 1, "none for sa_000000.tar/sa_10.jpg, .*--default-label"),
        ("archives", "webdataset", "out", 1, "needs a label"),
    ],
)
def test_what_a_trainer_could_not_use(request, tmp_path, fixture, format, out, code, message):
    error = export(request.getfixturevalue(fixture), format, tmp_path / out, exit_code=code)[
        "error"
    ]
    assert re.search(message, error)
    assert list(tmp_path.iterdir()) == []


def test_the_source_and_the_store_are_not_written_to(images):
    for folder in (images.source, images.store):
        assert "lies in" in export(images, "edm2", folder / "out", exit_code=2)["error"]


def test_a_default_label(archives, tmp_path):
    export(archives, "repa", tmp_path, "--default-label", 3)
    assert [label for *_, label in trainers.repa(tmp_path)] == [3] * 4


@pytest.mark.parametrize(
    ("format", "members", "message"),
    [
        (
            "npz",
            {"a.tar": ["x.jpg", "x.png"]},
            "x.jpg and a.tar/x.png would both become a.tar/x.npz",
        ),
        ("sa1b-npy", {"a.tar": ["sa_1.jpg", "b/001.jpg"]}, "both become id 1 in a.npy"),
        ("sa1b-npy", {"a/x.tar": ["1.jpg"], "b/x.tar": ["2.jpg"]}, "both become x.npy"),
        ("sa1b-npy", {"a.tar": ["x.jpg"]}, "have no id"),
    ],
)
def test_keys_that_collide(project, format, members, message):
    for archive, names in members.items():
        write_tar(project.folder / "tars" / archive, dict.fromkeys(names, jpeg(0)))
    project.run(source="tars", image=MIRRORED)
    assert message in export(project, format, project.folder / "out", exit_code=1)["error"]
    assert not (project.folder / "out").exists()


def test_one_odd_name_does_not_end_an_sa1b_export(project, caplog):
    write_tar(project.folder / "x.tar.gz", {"sa_1.jpg": jpeg(0), "cover.jpg": jpeg(1)})
    project.run(source="x.tar.gz")
    assert export(project, "sa1b-npy", project.folder / "out")["left_out"] == 1
    assert trainers.sa1b(project.folder / "out", "x.tar")["indices"] == [1]
    assert "x.tar.gz/cover.jpg" in caplog.text


def test_class_folders_keep_the_labels_and_members_stay_inside(project, caplog):
    labels = {"../../../up": 10, "/root": 2, "plain": 0}
    members = {f"{name}.jpg": jpeg(0) for name in labels}
    write_tar(
        project.folder / "a.tar", members | {f"{k}.cls": b"%d" % n for k, n in labels.items()}
    )
    project.run(source="a.tar", image=MIRRORED)
    export(project, "npz", out := project.folder / "out")
    assert {name: label for name, (_, label) in trainers.class_tree(out, ".npz").items()} == {
        "00/a.tar/plain.npz": 0,
        "02/a.tar/root.npz": 2,
        "10/a.tar/__/__/__/up.npz": 10,
    }
    assert "These classes have no samples: 01, 03" in caplog.text


def test_remapped_class_folders_keep_their_new_labels(project):
    write_files(project.folder, {"map.csv": b"cat,1\ndog,0"})
    project.run(image=MIRRORED, label_map="map.csv")
    export(project, "npz", project.folder / "out", "--data-split", "val")
    found = trainers.class_tree(project.folder / "out/val", ".npz")
    assert (found["1/cat/0.npz"][1], found["0/dog/9.npz"][1]) == (1, 0)


def test_a_value_too_large_for_the_format(project, vae_folder):
    project.run(vae={"model": str(vae_folder), "scaling_factor": 1e6})
    error = export(project, "sa1b-npy", project.folder / "out", exit_code=1)["error"]
    assert "too large for this format's float16" in error


def test_other_features_than_the_trainers_only_warn(images, tmp_path, caplog):
    export(images, "safetensors", tmp_path)
    assert "usually has ['dinov2-vit-b']" in caplog.text


def test_sigterm_removes_the_unfinished_export(images, tmp_path, monkeypatch):
    monkeypatch.setattr(Rows, "read", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert "interrupted" in export(images, "edm2", tmp_path / "out", exit_code=1)["error"]
    assert list(tmp_path.iterdir()) == []


def test_images_are_cropped_only_from_the_files_that_were_encoded(project):
    project.run()
    moved, out = shutil.move(project.source, project.folder / "moved"), project.folder / "out"
    assert "--source" in export(project, "repa", out, exit_code=1)["error"]
    write_files(moved, {"dog/7.jpg": jpeg(0), "cat/0-new.jpg": jpeg(0)})
    error = export(project, "repa", out, "--source", moved, exit_code=1)["error"]
    assert "dog/7.jpg has changed" in error
    write_files(moved, project.files)
    assert export(project, "repa", out, "--source", moved)["samples"] == 10
