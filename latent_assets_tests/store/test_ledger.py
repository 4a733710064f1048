"""These tests check the commit protocol: races, durability, and paths that are no store."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from latent_assets import StoreError
from latent_assets.store import ColumnWriter, Ledger
from latent_assets_tests.datasets import contents, write_files
from latent_assets_tests.store.building import (
    NO_STATS,
    SHARD,
    column,
    random_rows,
    table,
    write_rows,
)

ROWS = random_rows(3, 2, 2)


def test_rivals_that_link_at_once_leave_one_receipt(tmp_path, monkeypatch):
    link, together = os.link, Barrier(4, timeout=30)

    def link_together(source, target):
        if "columns" in target.parts and target.parent.name == "000001":
            together.wait()
        link(source, target)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(lambda _: write_rows(tmp_path, column(), [ROWS]), range(4)))

    ledger = Ledger(tmp_path)
    assert ledger.receipts(column(), SHARD).versions() == ledger.tables(SHARD).versions() == [1]
    assert receipts == [ledger.receipts(column(), SHARD).read(1)] * 4


def test_data_is_durable_before_its_receipt_appears(tmp_path, monkeypatch):
    fsync, link, synced, when_linked = os.fsync, os.link, set(), {}

    def note_sync(descriptor):
        fsync(descriptor)
        synced.add(os.fstat(descriptor).st_ino)

    def note_link(source, target):
        when_linked[target] = set(synced)
        link(source, target)

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(os, "link", note_link)
    (array,) = write_rows(tmp_path, column(), [ROWS]).arrays

    folder = tmp_path / array.path
    receipt = folder.parent / "000001/zarr.json"
    needed = [*folder.iterdir(), folder, folder.parent, receipt]
    assert list(when_linked)[-1] == receipt
    assert {path.stat().st_ino for path in needed} <= when_linked[receipt]


def test_rows_without_a_receipt_do_not_exist(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.create()
    writer = ColumnWriter(ledger, column(), SHARD)
    writer.append(ROWS, NO_STATS)
    with pytest.raises(ValueError, match="3 rows were written for 4 samples"):
        writer.commit(ledger.tables(SHARD).commit(table(4)), {})
    writer.close()
    assert ledger.receipts(column(), SHARD).versions() == []


def test_a_version_marked_bad_is_written_again_beside_it(tmp_path):
    receipt = write_rows(tmp_path, column(), [ROWS])
    before, ledger = contents(tmp_path), Ledger(tmp_path)
    ledger.receipts(column(), SHARD).mark_bad(1, "a test")
    assert ledger.find_receipt(column(), SHARD, receipt.content) is None
    write_rows(tmp_path, column(), [ROWS])
    assert ledger.find_receipt(column(), SHARD, receipt.content).version == 2
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"store": b"a file"}, "is a file"),
        ({"store/thesis.tex": b""}, "holds something other"),
        ({"store/zarr.json": b'{"zarr_format": 3, "node_type": "group"}'}, "holds something other"),
        (
            {"store/zarr.json": b'{"attributes":{"format":"latent-assets","format_version":2}}'},
            "format version 2.* Upgrade",
        ),
    ],
)
def test_a_path_that_holds_something_else_is_refused(tmp_path, files, message):
    before = contents(write_files(tmp_path, files))
    with pytest.raises(StoreError, match=message):
        Ledger(tmp_path / "store").create()
    assert contents(tmp_path) == before
