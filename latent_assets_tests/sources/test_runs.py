"""Whole runs store what the sources give of partners, repeats, captions and videos."""

import time
from unittest import mock

import numpy as np
import pytest

from latent_assets.pipeline import prepare_pending_work
from latent_assets.recipe import load_recipe
from latent_assets.sources import arrivals, videos
from latent_assets.store import open_store
from latent_assets_tests.datasets import jpeg, write_files, write_parquet
from latent_assets_tests.models.video_vaes import save_video_vae
from latent_assets_tests.sources.layouts import packed
from latent_assets_tests.videos import mp4


def rows(store, column="moments"):
    return np.asarray(store.read(column, range(len(store))))


def test_a_run_and_the_schedule_follow_a_partners_file(project):
    write_files(project.folder / "c", project.files)
    project.settings |= {"controls": "c", "max_rejected": 0.5}
    project.run()
    np.testing.assert_allclose(
        rows(project.open(), "controls/control"), rows(project.open()), atol=1e-5
    )
    (project.folder / "c/cat/5.jpg").unlink()
    assert sum(project.run()) == 0
    assert "there is no image cat/5.*" in project.open().rejects["cat/5.jpg"]

    def arrive(data):
        write_files(project.folder / "c", {"cat/5.jpg": data})

    def grow(_):
        time.sleep(0.02)  # This is longer than a tick of the file system's clock.
        arrive(project.files["cat/5.jpg"])

    recipe = load_recipe(project.recipe_file())
    arrive(b"a start")
    with mock.patch.object(arrivals, "time", mock.Mock(time=time.time, sleep=grow)):
        waiting = prepare_pending_work(recipe)
    assert (waiting.shards, waiting.arriving) == ([], {str(project.folder / "c/cat/5.jpg")})
    with mock.patch.object(arrivals, "SECONDS_AT_REST", 0):
        assert prepare_pending_work(recipe).shards == ["00001"]
    project.run()
    assert len(project.open()) == 10


def test_naming_another_column_encodes_its_images(project):
    write_parquet(project.folder / "pairs.parquet", {"before": [jpeg(1)], "after": [jpeg(2)]})
    project.run(source="pairs.parquet", columns={"image": "before"})
    before = rows(project.open())
    assert project.run(source="pairs.parquet", columns={"image": "after"})[0] == 1
    assert not np.allclose(rows(project.open()), before)


def test_repeats_and_further_captions_change_without_encoding(project):
    project.run()
    (project.source / "cat").rename(project.source / "3_cat")
    (project.source / "dog").rename(project.source / "1_dog")
    write_files(project.source, {"3_cat/0.txt": b"one\ntwo"})
    assert sum(project.run(repeats=True, captions={"several": "all"})) == 0
    store = project.open()
    first, last = store.index("3_cat/0.jpg"), store.index("1_dog/9.jpg")
    assert (store.captions[first], store.captions[last]) == ("one", "dog")
    assert (store.repeats[first], store.repeats[last]) == (3, 1)


@pytest.mark.slow
def test_workers_read_the_same_clips_from_every_container(project, monkeypatch):
    monkeypatch.setattr(videos, "MAX_BYTES_IN_MEMORY", 0)
    files = {"a.mp4": mp4(), "a.txt": b"a pattern", "b.mp4": mp4(rate=24), "c.jpg": jpeg(0)}
    write_files(project.folder / "loose", files)
    write_files(
        project.folder, {f"v.{kind}": packed(files, kind) for kind in ("tar", "tgz", "zip")}
    )
    save_video_vae(project.folder / "wan")
    project.settings |= {
        "image": None,
        "video": {"size": 32, "frames": [1, 5], "clips": "consecutive", "max_aspect": 1},
        "vae": {"model": str(project.folder / "wan")},
        "num_workers": 1,
    }
    project.run(source="loose")
    expected = project.open()
    assert (expected.keys[:2], expected.captions[1]) == (["a.mp4#0", "a.mp4#5"], "a pattern")
    clips = range(len(expected) - 1)
    for name in ("v.tar", "v.tgz", "v.zip"):
        project.run(source=name, store=f"{name}.zarr")
        store = open_store(project.folder / f"{name}.zarr")
        assert list(store.keys) == [f"{name}/{key}" for key in expected.keys]
        assert list(store.captions) == list(expected.captions)
        np.testing.assert_array_equal(store.read("moments", clips), expected.read("moments", clips))
    # The limit counts files, also once the store knows how many clips they give.
    assert not project.prepared(source="v.tgz", store="v.tgz.zarr", limit=3).is_trial
    project.run(source="v.tgz", store="trial.zarr", limit=1)
    keys = open_store(project.folder / "trial.zarr").keys
    assert list(keys) == [f"v.tgz/{key}" for key in expected.keys if key.startswith("a.mp4")]


def test_the_recipe_is_blamed_for_samples_that_repeats_leave_out(project, caplog):
    (project.source / "cat").rename(project.source / "0_cat")
    project.run()
    project.run(repeats=True)
    assert (
        "6 of them lie in a folder with 0 repeats. To undo that, restore the recipe" in caplog.text
    )
