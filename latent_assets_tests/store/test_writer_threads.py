"""Other threads write a column's files. These tests hold them up, or make them fail."""

import errno
import os
import threading
import weakref

import numpy as np
import psutil
import pytest
import zarr

from latent_assets import StoreError
from latent_assets.store import ColumnWriter, Ledger
from latent_assets_tests.store.building import SHARD, column, random_rows, table, write_rows

ROWS = random_rows(40, 6, 50)
PATIENCE = 60


@pytest.fixture(autouse=True)
def files_of_four_rows(monkeypatch):
    monkeypatch.setattr("latent_assets.store.writer.FILE_BYTES", 4 * ROWS[0].nbytes)


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.create()
    return ledger


def assert_zarr_reads(path, batches):
    (array,) = write_rows(path, column(), batches).arrays
    found = zarr.open_array(path / array.path, mode="r")[:]
    np.testing.assert_array_equal(found, np.concatenate(batches), strict=True)


def test_eight_files_are_written_at_the_same_time(tmp_path, monkeypatch):
    writev, all_have_come = os.writev, threading.Barrier(8, timeout=PATIENCE)

    def together(*arguments):
        all_have_come.wait()
        return writev(*arguments)

    monkeypatch.setattr(os, "writev", together)
    assert_zarr_reads(tmp_path, np.split(ROWS[:32], 16))


def test_a_disk_that_takes_a_few_bytes_at_a_time_gets_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda file, pieces: os.write(file, b"".join(pieces)[:151]))
    assert_zarr_reads(tmp_path, [ROWS])


def test_a_batch_may_have_more_rows_than_one_system_call_takes(tmp_path, monkeypatch):
    monkeypatch.setattr("latent_assets.store.writer.FILE_BYTES", 2**20)
    assert_zarr_reads(tmp_path, [random_rows(1500, 2, 3)[:, :, ::-1]])


def test_a_slow_disk_holds_up_the_caller_before_rows_pile_up(ledger, monkeypatch):
    writev, appended, alive, disk_may_go = os.writev, [], [], threading.Event()

    def held_up(*arguments):
        disk_may_go.wait(PATIENCE)
        return writev(*arguments)

    monkeypatch.setattr(os, "writev", held_up)
    monkeypatch.setattr("latent_assets.store.writer.MAX_WAITING_BYTES", 10 * ROWS[0].nbytes)
    writer, release = ColumnWriter(ledger, column(), SHARD), threading.Timer(0.5, disk_may_go.set)
    release.start()
    for row in ROWS:
        batch = row[None].copy()
        writer.append(batch, None)
        appended.append(weakref.ref(batch))
        alive.append(sum(reference() is not None for reference in appended))
    writer.commit(ledger.tables(SHARD).commit(table(len(ROWS))), {})
    release.join()
    # Each of the eight threads may still hold the row that it has just written.
    assert max(alive) <= 10 + 8


@pytest.mark.parametrize("operation", ["writev", "fsync"])
@pytest.mark.parametrize("name", ["c.0.0.0", "c.9.0.0"])
def test_one_failure_in_any_file_prevents_the_receipt(ledger, monkeypatch, operation, name):
    function, failures = getattr(os, operation), [OSError(errno.ENOSPC, "No space left")]

    def failing_once(file, *arguments):
        inodes = [path.stat().st_ino for path in ledger.path.rglob(name)]
        if os.fstat(file).st_ino in inodes and failures:
            raise failures.pop()
        return function(file, *arguments)

    samples, threads = ledger.tables(SHARD).commit(table(len(ROWS))), set(threading.enumerate())
    writer = ColumnWriter(ledger, column(), SHARD)
    monkeypatch.setattr(os, operation, failing_once)

    def write():
        for batch in np.split(ROWS, 20):
            writer.append(batch, None)
        writer.commit(samples, {})

    with pytest.raises(StoreError, match=f"{name}: No space left"):
        write()
    writer.close()
    assert ledger.receipts(column(), SHARD).versions() == []
    assert set(threading.enumerate()) <= threads
    assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(ledger.path))]
