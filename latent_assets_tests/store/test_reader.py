"""`Store` reads one snapshot, and raises rather than return damaged data."""

import shutil
import sys

import pytest

from latent_assets import DamagedStoreError, StoreError, open_store
from latent_assets_tests.datasets import call
from latent_assets_tests.store.building import column, publish_rows, random_rows, write_rows

ROWS = random_rows(3, 2, 2)


def read_everything(path):
    store = open_store(path)
    return store.keys, store.read("moments", [0, 1, 2])


@pytest.fixture
def needed_files(tmp_path):
    (array,) = publish_rows(tmp_path, column(), [ROWS]).arrays
    folder = tmp_path / array.path
    return [
        folder / "c.0.0.0",
        folder.parent / "000001/zarr.json",
        tmp_path / "samples/00000/000001/zarr.json",
    ]


def test_any_flipped_byte_raises_and_names_the_shard(tmp_path, needed_files):
    for path in needed_files:
        whole = path.read_bytes()
        for position in range(len(whole)):
            path.write_bytes(
                whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
            )
            with pytest.raises(DamagedStoreError, match="shard 00000"):
                read_everything(tmp_path)
        path.write_bytes(whole)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("kept", [None, 0, 20])
def test_a_file_deleted_or_cut_short_raises(tmp_path, needed_files, which, kept):
    path = needed_files[which]
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DamagedStoreError, match="shard 00000"):
        read_everything(tmp_path)


def test_a_damaged_snapshot_is_not_replaced_by_an_older_one(tmp_path):
    publish_rows(tmp_path, column(), [ROWS])
    publish_rows(tmp_path, column(), [ROWS + 1], content="b")
    (tmp_path / "snapshots/000002/zarr.json").write_text("{}")
    with pytest.raises(DamagedStoreError, match="snapshots/000002"):
        open_store(tmp_path)


def test_another_receipt_under_a_lost_ones_number_is_not_read(tmp_path, needed_files):
    shutil.rmtree(needed_files[1].parent)
    write_rows(tmp_path, column(), [ROWS + 1], content="b")
    with pytest.raises(DamagedStoreError, match="not the one that was published"):
        read_everything(tmp_path)


def test_an_open_store_keeps_its_snapshot(tmp_path):
    publish_rows(tmp_path, column(), [ROWS])
    before = open_store(tmp_path)
    publish_rows(tmp_path, column(), [ROWS + 1], content="b")
    assert (before.read("moments", [0, 1, 2]) == ROWS).all()
    assert (open_store(tmp_path).read("moments", [0, 1, 2]) == ROWS + 1).all()


def test_there_is_nothing_to_open_before_publishing(tmp_path):
    with pytest.raises(StoreError, match="no store at"):
        open_store(tmp_path)
    write_rows(tmp_path, column(), [ROWS])
    with pytest.raises(StoreError, match="no published snapshot"):
        open_store(tmp_path)


def test_wrong_calls(tmp_path):
    publish_rows(tmp_path, column(), [ROWS])
    store = open_store(tmp_path)
    assert store.read("moments", []).shape == (0, 2, 2)
    with pytest.raises(StoreError, match="Did you mean 'moments'"):
        store.read("moment", [0])
    with pytest.raises(IndexError, match="row 3 is outside"):
        store.read("moments", [3])
    for rows in ([0.5], [True, False, True], 1):
        with pytest.raises(TypeError, match="integers"):
            store.read("moments", rows)


def test_the_repr_reads_no_file(tmp_path):
    publish_rows(tmp_path / "store", column(), [ROWS])
    store = open_store(tmp_path / "store")
    shutil.rmtree(store.path)
    assert repr(store) == f"<Store '{tmp_path}/store': snapshot 1, 3 samples, columns moments>"
    assert store.moments_column == column()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("moments", "moments"),
        ("moments_flip", "moments"),
        ("features/text", "features"),
        ("features_flip/moments", "features"),
        ("text/t5", "text"),
        ("text_pooled/clip", "text_pooled"),
        ("depths", "unknown"),
    ],
)
def test_a_column_has_a_kind_without_storing_it(name, kind):
    described = column().model_copy(update={"name": name})
    assert described.kind == kind
    assert described.is_of_captions == (name in ("text/t5", "text_pooled/clip"))
    assert "kind" not in described.model_dump()


def test_reading_imports_neither_zarr_nor_the_recipe(tmp_path):
    publish_rows(tmp_path, column(), [ROWS], "zstd")
    script = """import sys, latent_assets
sys.modules["zarr"] = sys.modules["latent_assets.recipe"] = None
store = latent_assets.open_store(sys.argv[1])
store.keys, store.read("moments", [0])"""
    result = call(sys.executable, "-c", script, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_run_that_writes_no_array_does_not_import_zarr(project, monkeypatch):
    project.run()
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert project.run() == (0, 0)


@pytest.mark.parametrize("size", ["lots", "-1GB", "", 200, 0, True, float("inf"), [1]])
def test_a_cache_size_that_is_no_size_is_refused(tmp_path, size):
    with pytest.raises(ValueError, match="takes a size such as '200GB'"):
        open_store(tmp_path, cache_dir=tmp_path, cache_size=size)


@pytest.mark.parametrize(("folder", "size"), [("a", None), (None, "1GB"), ("s3://a/b", "1GB")])
def test_a_cache_needs_a_local_folder_and_a_size(tmp_path, folder, size):
    with pytest.raises(ValueError, match="needs a local folder and a size"):
        open_store(tmp_path, cache_dir=folder, cache_size=size)


def test_a_store_on_a_disk_says_that_it_is_not_cached(tmp_path, caplog):
    publish_rows(tmp_path / "store", column(), [ROWS])
    store = open_store(tmp_path / "store", cache_dir=tmp_path / "cache", cache_size=200e9)
    assert (store.read("moments", [0, 1, 2]) == ROWS).all()
    assert "is read without the cache" in caplog.text
    assert not (tmp_path / "cache").exists()
