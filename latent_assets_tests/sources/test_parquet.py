import os
import re

import numpy as np
import pytest

from latent_assets import open_store
from latent_assets.errors import RecipeError, SourceError
from latent_assets.pipeline import ShardFailure
from latent_assets_tests.datasets import (
    as_image_column,
    jpeg,
    write_files,
    write_parquet,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

FILES = {f"{n}.jpg": jpeg(n) for n in range(7)}
CAPTIONS = [" a cat\r\n", None, "猫, **b** =1+1", "", "NA", "two\nlines", "x"]
CLEAN = ["a cat", None, "猫, **b** =1+1", None, "NA", "two\nlines", "x"]


def table(project, name="table/train-00000-of-00001.parquet", **columns):
    usual = {"image": as_image_column(FILES), "text": CAPTIONS}
    chosen = {key: value for key, value in (usual | columns).items() if value is not None}
    project.settings["source"] = "table"
    return write_parquet(project.folder / name, chosen)


@pytest.mark.parametrize("crop", ["adm", "bucket"])
def test_a_folder_a_tar_and_a_parquet_file_give_the_same(project, crop):
    texts = {f"{n}.txt": text.encode() for n, text in enumerate(CAPTIONS) if text is not None}
    write_files(project.folder / "folder", FILES | texts)
    write_tar(project.folder / "tar/a.tar", texts | FILES)
    table(project)
    found = []
    for source in ("folder", "tar", "table"):
        image = {"size": 64, "crop": crop}
        project.run(source=source, store=f"{source}.zarr", image=image, batch_size=1)
        store = open_store(project.folder / f"{source}.zarr")
        assert [key.rpartition("/")[2] for key in store.keys] == list(FILES)
        assert store.captions == CLEAN
        found.append([store.read("moments", [row]) for row in range(7)])
    np.testing.assert_equal(found[1:], [found[0]] * 2)


def test_named_columns_labels_and_rows_without_a_file(project):
    files = [*list(FILES.values())[:6], None]
    others = {"jpg": files, "mask": [b""] * 7, "id": list("abcdefg"), "Label": [3, None] + [0] * 5}
    table(project, image=None, alt=list("1234567"), **others)
    project.run(columns={"image": "jpg", "caption": "alt", "key": "id"}, max_rejected=0.5)
    store = project.open()
    assert store.keys[1] == "train-00000-of-00001.parquet/b"
    assert (store.captions[1], store.labels[:3].tolist()) == ("2", [3, -1, 0])
    assert list(store.rejects.values()) == ["the row holds no file"]


def test_a_row_without_a_name_of_its_own_is_numbered(project):
    names = ["x.jpg", None, "x.jpg"]
    table(
        project, "table/a.parquet", text=None, image=[{"bytes": jpeg(0), "path": n} for n in names]
    )
    project.run()
    assert project.open().keys == ["a.parquet/x.jpg", "a.parquet/000001", "a.parquet/000002"]


@pytest.mark.parametrize(
    ("columns", "named", "message"),
    [
        ({"image": list("abcdefg")}, {}, "has no files in it"),
        ({"image": list("abcdefg"), "mask": [b""] * 7}, {}, "has files in mask"),
        ({"image": [{"inner": {"bytes": b""}}] * 7}, {}, "has no files in it"),
        ({"image": None, "a": [b""] * 7, "b": [b""] * 7}, {}, "has files in a, b"),
        ({}, {"caption": "txet"}, "columns.caption is 'txet', but .* has image, text"),
        ({"caption": CAPTIONS}, {}, "has text and caption"),
        ({"id": [1] * 7}, {"key": "id"}, "row 1 of .* has no id of its own"),
        ({"label": ["cat"] * 7}, {"label": "label"}, "`label_map` can turn names into numbers"),
    ],
)
def test_mistakes_fail_the_shard(project, columns, named, message):
    table(project, **columns)
    assert re.search(message, project.encode(columns=named)[0]["00000"].reason)


def test_words_in_a_column_called_label_are_no_labels(project, caplog):
    table(project, label=["cat"] * 7)
    project.run()
    assert set(project.open().labels) == {-1}
    assert "holds no whole numbers" in caplog.text


def test_a_file_that_is_cut_short_fails_alone(project):
    os.truncate(table(project, "table/a.parquet"), 3000)
    table(project, "table/b.parquet")
    results, _ = project.encode()
    assert "a.parquet is cut short or damaged" in results["00000"].reason
    assert not isinstance(results["00001"], ShardFailure)


def test_splits_are_not_mixed_and_a_downloaders_notes_are_no_samples(project, caplog):
    table(project), table(project, "table/test-00000-of-00001.parquet")
    with pytest.raises(SourceError, match="the splits test and train"):
        project.prepared()
    assert project.run(source="table/train-*") == (7, 0)
    write_tar(project.folder / "table/00000.tar", {"a.jpg": jpeg(0)})
    assert project.run(store="other.zarr") == (1, 0)
    assert "are not read, as the source has other samples" in caplog.text
    with pytest.raises(SourceError, match=r"would now be passed over for 00000\.tar"):
        project.prepared()


def test_a_downloaders_notes_may_arrive_before_its_archive(project):
    table(project, "table/00000.parquet", image=None)
    assert isinstance(project.encode()[0]["00000"], ShardFailure)
    write_tar(project.folder / "table/00000.tar", {"a.jpg": jpeg(0)})
    assert project.run() == (1, 0)


@pytest.mark.parametrize(
    "layout", ["default/{}/0000.parquet", "dev-pets_{}.parquet", "data/train/{}.parquet"]
)
def test_a_split_may_be_named_anywhere_in_a_path(project, layout):
    table(project, "table/" + layout.format("train"))
    assert len(project.prepared().shards) == 1
    table(project, "table/" + layout.format("validation"))
    with pytest.raises(SourceError, match=r"the splits \S*train and \S*validation"):
        project.prepared()


@pytest.mark.parametrize(
    "settings",
    [{"columns": {"label": "y"}}, {"columns": {"caption": "y"}, "members": {"caption": "txt"}}],
)
def test_columns_that_nothing_could_have_are_refused(project, settings):
    with pytest.raises(RecipeError, match="would have no effect"):
        project.prepared(**settings)
