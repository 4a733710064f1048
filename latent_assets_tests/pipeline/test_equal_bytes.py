"""Bytes that the store has a row for are not encoded again, whatever their key or shard."""

import shutil

import numpy as np
import pytest

from latent_assets.pipeline import ShardFailure, forecast, prepare_dry_run
from latent_assets.recipe import load_recipe
from latent_assets.store import Ledger, collect_garbage, earlier, verify_store
from latent_assets_tests import seeded
from latent_assets_tests.datasets import jpeg, write_files, write_tar
from latent_assets_tests.sounds import noise, sound_file
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


def rename_a_folder(project):
    (project.source / "cat").rename(project.source / "kitten")


def move_to_another_class(project):
    (project.source / "cat/1.jpg").rename(project.source / "dog/1.jpg")


def pack_into_a_tar(project):
    members = {key.replace("/", "-"): data for key, data in reversed(project.files.items())}
    shutil.rmtree(project.source)
    write_tar(project.source / "packed.tar", members)


def planned(project):
    return forecast(prepare_dry_run(load_recipe(project.recipe_file())))["to_encode"]["vae_moments"]


def assert_equal_to_a_fresh_build(project):
    project.run(store="fresh.zarr")
    assert same(view(project.store), view(project.folder / "fresh.zarr"))


@pytest.mark.parametrize("change", [rename_a_folder, move_to_another_class, pack_into_a_tar])
def test_files_that_move_encode_nothing(project, change):
    project.settings["image"] = {"size": 32, "flip": True}
    project.run()
    change(project)
    assert planned(project) == 0
    assert project.run() == (0, 0)
    collect_garbage(Ledger(project.store), keep=1)
    assert verify_store(project.store, repair=False) == []
    assert_equal_to_a_fresh_build(project)


def test_only_the_new_file_among_moved_and_copied_ones_is_encoded(project):
    project.run()
    rename_a_folder(project)
    write_files(project.source, {"kitten/0-new.jpg": jpeg(50), "dog/copy.jpg": jpeg(7)})
    assert planned(project) == 1
    assert project.run() == (1, 0)
    assert_equal_to_a_fresh_build(project)


def test_buckets_and_captions_move_with_their_folder(project, tmp_path):
    captions = {key.replace("jpg", "txt"): key.encode() * 9 for key in project.files}
    write_files(project.source, captions)
    text = {"name": "clip", "max_length": 8} | seeded.save_clip(tmp_path / "clip")
    project.settings |= {"image": {"size": 64, "crop": "bucket"}, "text": [text]}
    project.run()
    before = {column: project.by_key(column) for column in project.open().columns}
    rename_a_folder(project)
    results, coverage = project.encode()
    assert not any(column.encoded for result in results.values() for column in result.columns)
    assert coverage.truncated == {"text/clip": 10}
    for column, rows in before.items():
        moved = {key.replace("cat", "kitten"): row for key, row in rows.items()}
        np.testing.assert_equal(project.by_key(column), moved)


def test_a_renamed_clip_is_not_encoded(project, oobleck_folder):
    clips = {f"{n}.wav": sound_file(noise(5000 * n, seed=n)) for n in (1, 2)}
    folder = write_files(project.folder / "sounds", clips)
    project.settings |= {"source": "sounds", "image": None, "audio": {}}
    project.settings["vae"] = {"model": str(oobleck_folder)}
    project.run()
    before = project.by_key()["2.wav"]
    (folder / "2.wav").rename(folder / "3.wav")
    assert project.run() == (0, 0)
    np.testing.assert_equal(project.by_key()["3.wav"], before)


def test_a_damaged_row_of_another_shard_is_encoded_again(project):
    project.run()
    (array,) = project.store.glob("columns/moments/*/00000/*/c.*")
    array.write_bytes(bytes(array.stat().st_size))
    rename_a_folder(project)
    results, coverage = project.encode()
    assert not any(isinstance(result, ShardFailure) for result in results.values())
    assert coverage.complete
    assert sum(result.encoded("vae_moments") for result in results.values()) == 4
    assert_equal_to_a_fresh_build(project)


def test_a_full_index_has_the_shards_that_have_lost_files(project, monkeypatch):
    monkeypatch.setattr(earlier, "MAX_INDEXED_ROWS", 2)
    project.run()
    (project.source / "dog/9.jpg").rename(project.source / "dog/renamed.jpg")
    write_files(project.source, {"dog/copy.jpg": project.files["cat/0.jpg"]})
    assert project.run() == (1, 0)
    assert_equal_to_a_fresh_build(project)
