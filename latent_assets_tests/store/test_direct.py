"""These tests strain the fast path of reading. test_arrays.py holds it to zarr-python's values."""

import errno
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from latent_assets import DamagedStoreError, StoreError, open_store
from latent_assets.store import direct, writer
from latent_assets.store.direct import OpenFiles
from latent_assets.store.rows import ShardRows
from latent_assets_tests.datasets import spy
from latent_assets_tests.store.building import column, publish_rows, random_rows

ROWS = random_rows(60, 4, 8)
LARGE_ROWS = random_rows(9, 128, 512)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The store has 30 array files, of which 4 may be open."""
    monkeypatch.setattr(writer, "FILE_BYTES", 2 * ROWS[0].nbytes)
    monkeypatch.setattr(direct, "OPEN_FILES", OpenFiles(4))
    publish_rows(tmp_path, column(), [ROWS])
    return open_store(tmp_path)


def open_files(folder):
    return sum(file.path.startswith(str(folder)) for file in psutil.Process().open_files())


def test_open_files_are_bounded_over_all_stores_and_threads(store):
    stores = [store, open_store(store.path)]

    def read(seed):
        order = np.random.default_rng(seed).permutation(60)
        return np.array_equal(stores[seed % 2].read("moments", order), ROWS[order])

    with spy(ShardRows, "read") as general_path, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, range(200)))
    assert (open_files(store.path), general_path.call_count) == (4, 0)


def test_files_close_with_their_store(store):
    other = open_store(store.path)
    other.read("moments", [0])
    assert open_files(store.path) == 1
    del other
    assert open_files(store.path) == 0


@pytest.mark.parametrize("refusal", [errno.EAGAIN, errno.EOPNOTSUPP])
def test_rows_that_are_not_cached_or_a_mount_that_cannot_tell(store, monkeypatch, refusal):
    preadv = os.preadv

    def only_waiting(descriptor, buffers, offset, flags):
        if flags:
            raise OSError(refusal, "")
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", only_waiting)
    with spy(ShardRows, "read") as general_path:
        np.testing.assert_array_equal(store.read("moments", range(60)), ROWS)
    assert general_path.call_count == 0


@pytest.mark.parametrize("rows", [ROWS[:9], LARGE_ROWS], ids=["small", "large"])
@pytest.mark.parametrize("damaged", [0, 1, 8])
def test_damage_after_a_file_was_opened_raises(tmp_path, rows, damaged):
    (array,) = publish_rows(tmp_path, column(), [rows]).arrays
    store, path = open_store(tmp_path), tmp_path / array.path / "c.0.0.0"
    np.testing.assert_array_equal(store.read("moments", range(9)), rows)
    with path.open("r+b") as file:
        file.seek(damaged * (rows[0].nbytes + 4))
        file.write(b"harm")
    with pytest.raises(DamagedStoreError, match="fails its checksum"):
        store.read("moments", range(9))
    os.truncate(path, 10)
    with pytest.raises(DamagedStoreError):
        store.read("moments", [5])


def test_rows_of_equal_size_but_another_shape_are_not_mixed(tmp_path):
    publish_rows(tmp_path, column(), [random_rows(1, 4, 6), random_rows(1, 6, 4)])
    with pytest.raises(StoreError, match="shapes"):
        open_store(tmp_path).read("moments", [0, 1])


def test_reading_into_an_array(store):
    out = np.zeros((3, 4, 8), np.float16)
    store.read_into("moments", [7, 5], out, at=[2, 0])
    np.testing.assert_array_equal(out, [ROWS[5], 0 * ROWS[0], ROWS[7]])
    for wrong in (out.view(np.int16), out[:, :, ::2], out[:2]):
        with pytest.raises(ValueError, match=r"out must be|places"):
            store.read_into("moments", [0, 1, 2], wrong)


def test_a_pickled_store_keeps_its_snapshot(store):
    store.read("moments", [0])
    pickled = pickle.dumps(store)
    publish_rows(store.path, column(), [ROWS + 1], content="b")
    np.testing.assert_array_equal(pickle.loads(pickled).read("moments", [3])[0], ROWS[3])
    with pytest.raises(StoreError, match="no snapshot 3, only 2, 1"):
        open_store(store.path, snapshot=3)
