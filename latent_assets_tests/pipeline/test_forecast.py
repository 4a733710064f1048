"""`plan` says what a run then does, and a run refuses what cannot fit."""

import os
import shutil
from types import SimpleNamespace

import pytest

from latent_assets import StoreError
from latent_assets.pipeline import forecast, prepare_dry_run, store_status
from latent_assets.recipe import load_recipe
from latent_assets.store import verify_store
from latent_assets_tests.datasets import contents, jpeg, write_files, write_tar
from latent_assets_tests.seeded import edit_weights
from latent_assets_tests.sounds import noise, sound_file


def plan(project, **changes):
    recipe = load_recipe(project.recipe_file(**changes))
    before = contents(project.folder)
    planned = forecast(prepare_dry_run(recipe))
    assert contents(project.folder) == before
    return planned


def array_bytes(project):
    return sum(path.stat().st_size for path in project.store.rglob("c.*"))


def plan_and_run(project, **changes):
    """The plan, checked against the run that follows it."""
    planned, before = plan(project, **changes), array_bytes(project)
    assert project.run(**changes) == tuple(planned["to_encode"].values())
    assert sum(c["bytes"] for c in planned["columns"].values()) == pytest.approx(
        array_bytes(project) - before, rel=0.01
    )
    return planned


def why(planned):
    return planned["columns"]["moments"]["why"]


@pytest.fixture
def free(monkeypatch):
    def set_free(free_bytes):
        usage = SimpleNamespace(total=10**12, free=free_bytes)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    return set_free


def test_each_columns_bytes_before_there_is_a_store(project):
    features = ["dinov2-vit-s", {"name": "timm:resnet18", "input_size": 64, "storage": "float16"}]
    planned = plan_and_run(project, image={"size": 32, "flip": True}, features=features)
    assert (planned["changes"], planned["is_estimate"]) == (["10 files added"], False)
    for name, column in store_status(project.store)["columns"].items():
        assert planned["columns"][name]["bytes"] == pytest.approx(column["bytes"], rel=0.01)
    planned = plan_and_run(project)
    assert (planned["shards_to_write"], len(planned["dropped_columns"])) == (0, 5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"image": {"size": 40}}, "image.size 32 → 40"),
        ({"image": {"size": 32, "crop": "bicubic"}}, "image.crop adm → bicubic"),
        ({"image": {"size": 32, "decode": "plain"}}, "image.decode corrected → plain"),
        ({"precision": "bfloat16"}, "precision auto → bfloat16"),
        ({"storage": "float16"}, "storage float32 → float16"),
    ],
)
def test_a_changed_setting_is_named(project, change, reason):
    project.run()
    planned = plan_and_run(project, **change)
    assert (why(planned), planned["changes"]) == ([reason], [])
    assert plan_and_run(project)["bytes"] == 0


def test_changed_weights_are_named(project, vae_folder):
    folder = shutil.copytree(vae_folder, project.folder / "vae")
    project.run(vae={"model": "vae"})
    edit_weights(folder, lambda tensors: tensors["quant_conv.bias"][0].add_(1e-3))
    assert why(plan_and_run(project, vae={"model": "vae"})) == [f"the weights of {folder} changed"]
    planned = plan(project, vae={"model": "vae", "attention": "none"})
    assert why(planned) == ["vae.attention full → none"]


def test_changed_files_are_counted_by_their_content(project):
    project.run()
    write_files(project.source, {f"cat/{n}.jpg": jpeg(50 + n) for n in range(3)})
    os.utime(project.source / "dog/6.jpg", (0, 0))
    (project.source / "dog/9.jpg").unlink()
    planned = plan_and_run(project)
    assert why(planned) == planned["changes"] == ["3 files changed", "1 file removed"]
    assert (planned["columns"]["moments"]["carried_over"], planned["shards_to_write"]) == (2, 2)

    write_files(project.source, {"cow/a.jpg": jpeg(60), "cat/3.jpg": b""})
    assert set(plan_and_run(project)["changes"]) == {
        "3 files relabelled",
        "1 file newly rejected",
        "1 file added",
    }


def test_repaired_damage_is_named(project):
    project.run()
    next(project.store.rglob("c.*")).unlink()
    verify_store(project.store, repair=True)
    assert why(plan_and_run(project)) == ["1 shard damaged"]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_archives_are_counted_if_small_and_else_estimated(project, mode):
    project.settings |= {"source": "tars", "batch_size": 64}
    write_tar(project.folder / "tars/a.tar", project.files)
    planned = plan_and_run(project)
    assert (planned["changes"], planned["is_estimate"]) == (["1 archive added"], False)

    images = list(project.files.values())
    for number in range(10):
        members = {f"{n}.jpg": images[n % 10] for n in range(400)}
        write_tar(project.folder / f"tars/{number}.tar", members, mode)
    planned = plan(project)
    assert planned["is_estimate"]
    assert planned["to_encode"]["vae_moments"] == pytest.approx(4000, rel=0.1)


def test_too_many_rejects_are_foreseen(project):
    project.run()
    write_files(project.source, {f"cat/{n}.jpg": b"" for n in range(3)})
    assert "3 of 10 samples are rejected" in plan(project)["failures"][0]
    assert plan(project, max_rejected=0.3)["failures"] == []


@pytest.mark.parametrize("is_new", [False, True])
def test_a_broken_archive_is_named(project, is_new):
    path = write_tar(project.source / "a.tar", project.files)
    if not is_new:
        project.run()
    os.truncate(path, 5000)
    assert "a.tar is cut short" in plan(project)["failures"][0]


def test_the_bytes_of_audio_come_from_a_few_clips(project, oobleck_folder):
    clips = {
        f"{n}.wav": sound_file(noise(2048 * steps)) for n, steps in enumerate([200] + [10] * 19)
    }
    write_files(project.folder / "sounds", clips)
    project.settings |= {"source": "sounds", "image": None, "audio": {}, "shard_size": 20}
    planned = plan(project, vae={"model": str(oobleck_folder)})
    assert planned["is_estimate"]
    assert planned["columns"]["moments"]["bytes"] == pytest.approx(390 * 8 * 4, rel=0.01)


def test_a_run_that_cannot_fit_is_refused_before_it_writes(project, free):
    needed = plan(project)["bytes"]
    free(needed - 1)
    assert not plan(project)["fits"]
    with pytest.raises(StoreError, match=r"would write .* kB, but the disk .* `latent-assets gc`"):
        project.run()
    assert array_bytes(project) == 0
    assert project.run(check_room=False) == (10, 0)
    free(needed)
    assert project.run(image={"size": 32, "crop": "bicubic"}) == (10, 0)


def test_files_that_only_look_changed_need_no_room(project, free):
    project.run()
    for path in project.source.rglob("*.jpg"):
        os.utime(path, (0, 0))
    free(1)
    assert project.run() == (0, 0)


def test_an_estimate_that_is_a_little_too_large_only_warns(project, free, caplog):
    free(plan(project)["bytes"] - 1)
    assert project.run(compression="zstd") == (10, 0)
    assert "as that is an estimate" in caplog.text
