"""These tests check what `gc` removes and what it leaves, alone and beside a writer."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from latent_assets import DamagedStoreError, StoreError
from latent_assets.pipeline import STAGES, Observer, encode_shards, publish
from latent_assets.store import Lease, Ledger, collect_garbage, leases, verify_store
from latent_assets.store.writer import ArrayWriter
from latent_assets_tests.crashing import crashing_at
from latent_assets_tests.datasets import call, contents, jpeg, tool, write_files
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


def gc(project, **options):
    return collect_garbage(Ledger(project.store), **options)


def at_sizes(project, *sizes):
    """Run at each size, and return a reader on each snapshot that has read nothing yet."""
    readers = []
    for size in sizes:
        project.run(image={"size": size})
        readers.append(project.open())
    return readers


def arrays(folder):
    return list(folder.rglob("c.*"))


def age(path):
    long_ago = time.time() - 2 * leases.EXPIRY_SECONDS
    os.utime(path, (long_ago, long_ago))


def test_a_trainer_on_the_previous_snapshot_reads_on(project):
    oldest, previous, _ = at_sizes(project, 16, 24, 32)
    assert gc(project).kept_snapshots == [3, 2]
    assert previous.read("moments", range(10)).shape == (10, 8, 3, 3)
    assert previous.keys == list(project.files)
    with pytest.raises(DamagedStoreError, match="`gc` may have removed it"):
        oldest.read("moments", [0])
    assert project.run(image={"size": 24}) == (0, 0)
    assert project.run(image={"size": 16}) == (10, 0)


def test_keeping_one_leaves_as_many_files_as_a_fresh_build_has(project):
    at_sizes(project, 16, 32)
    for seed in (50, 51):
        write_files(project.source, {"cat/1.jpg": jpeg(seed)})
        project.run()
    before = view(project.store)
    gc(project, keep=1)
    project.run(store="fresh.zarr")
    assert len(contents(project.store)) == len(contents(project.folder / "fresh.zarr"))
    assert same(view(project.store), before)
    assert verify_store(project.store, repair=False) == []
    assert gc(project, keep=1).removed_files == 0
    write_files(project.source, {"cat/2.jpg": jpeg(52)})
    assert project.run() == (1, 0)


def test_a_dry_run_counts_what_a_real_one_removes(project):
    at_sizes(project, 16, 24, 32)
    write_files(project.store, {"NOTES.txt": b"mine", "columns/moments/mine.txt": b"mine"})
    copy = shutil.copytree(project.store / "columns/moments", project.store / "columns/moments.bak")
    before = contents(project.store)
    announced = gc(project, dry_run=True)
    assert contents(project.store) == before
    assert gc(project) == announced
    gone = [data for path, data in before.items() if not path.exists()]
    assert (announced.removed_files, announced.removed_bytes) == (len(gone), sum(map(len, gone)))
    assert gone
    assert b"mine" not in gone
    assert len(arrays(copy)) == 9


@pytest.mark.parametrize(("unpublished", "encoded"), [(False, 6), (True, 10)])
def test_a_crashed_runs_finished_shards_stay_unless_asked_for(project, unpublished, encoded):
    at_sizes(project, 16)
    prepared = project.prepared()
    list(encode_shards(prepared, ["00000"], STAGES))
    assert bool(gc(project, keep=1, unpublished=unpublished).unpublished_bytes) != unpublished
    assert project.run() == (encoded, 0)


def test_a_crashs_debris_goes_at_once_and_temporary_files_later(project):
    for operation in count(1):
        with crashing_at(operation) as crashed:
            project.run()
        if not crashed:
            break
    assert len(arrays(project.store)) > 3
    temporaries = list(project.store.rglob(".partial-*"))
    assert gc(project).running_writers == 0
    assert len(arrays(project.store)) == 3
    assert list(project.store.glob(".lease-*")) == []
    assert any(path.exists() for path in temporaries)
    for path in project.store.rglob(".partial-*"):
        age(path)
    gc(project)
    assert list(project.store.rglob(".partial-*")) == []


def test_gc_after_every_batch_of_a_writer(project):
    at_sizes(project, 32, 16, 24)
    write_files(project.source, {"cat/1.jpg": jpeg(50), "cat/new.jpg": jpeg(51)})
    prepared, collections = project.prepared(), []

    class Collector(Observer):
        def advanced(self, samples, source_bytes):
            collections.append(gc(project, keep=1, unpublished=True))

    # The writer goes back to the oldest snapshot's column, which is otherwise garbage.
    with prepared.lease:
        reports = list(encode_shards(prepared, prepared.shards, STAGES, Collector()))
        assert publish(prepared).complete
    assert sum(report.encoded("vae_moments") for report in reports) == 2
    assert {collection.running_writers for collection in collections} == {1}
    assert len(list(project.store.glob("columns/moments/*/"))) == 2
    project.run(store="fresh.zarr")
    assert same(view(project.store), view(project.folder / "fresh.zarr"))


def test_a_writer_waits_for_gc(project, caplog):
    caplog.set_level("INFO", "latent_assets")
    files = project.prepared().ledger.files
    with ThreadPoolExecutor(1) as pool:
        with Lease(files, "gc"):
            run = pool.submit(project.run)
            while "Waiting for `gc`" not in caplog.text:
                assert not run.done()
                time.sleep(0.01)
            assert not (project.store / "samples").exists()
        assert run.result() == (10, 0)


def test_a_lease_from_another_machine_lasts_until_it_expires(project):
    project.run()
    lease = write_files(project.store, {".lease-writer-other-0": b""}) / ".lease-writer-other-0"
    assert gc(project).running_writers == 1
    age(lease)
    assert gc(project).running_writers == 0
    assert not lease.exists()


def test_a_lease_is_renewed_while_its_holder_is_busy(project, monkeypatch):
    monkeypatch.setattr(leases, "_RENEWAL_SECONDS", 0.01)
    prepared, renewed = project.prepared(), threading.Event()
    monkeypatch.setattr(os, "utime", lambda _: renewed.set())
    with prepared.lease:
        assert renewed.wait(60)


@pytest.mark.parametrize(
    ("owner", "stalls_in", "uncommitted"),
    [
        (ArrayWriter, "append", "samples/*/*"),
        (ArrayWriter, "finish", "columns/*/*/*/000001"),
        (Ledger, "planned_shards", "snapshots/*"),
    ],
)
def test_a_writer_that_was_taken_for_dead_commits_nothing(
    project, monkeypatch, owner, stalls_in, uncommitted
):
    prepared, original = project.prepared(), getattr(owner, stalls_in)
    if owner is Ledger:
        list(encode_shards(prepared, prepared.shards, STAGES))

    def stall(*arguments):
        for lease in project.store.glob(".lease-*"):
            lease.unlink()
        return original(*arguments)

    monkeypatch.setattr(owner, stalls_in, stall)
    with pytest.raises(StoreError, match="taken for dead"):
        publish(prepared) if owner is Ledger else project.run()
    assert list(project.store.glob(uncommitted)) == []


def test_a_gc_that_was_taken_for_dead_removes_nothing(project, monkeypatch):
    at_sizes(project, 16, 32)
    before, column_nodes = contents(project.store), Ledger.column_nodes

    def stall(*arguments):
        for lease in project.store.glob(".lease-*"):
            lease.unlink()
        return column_nodes(*arguments)

    monkeypatch.setattr(Ledger, "column_nodes", stall)
    with pytest.raises(StoreError, match="taken for dead"):
        gc(project, keep=1)
    assert contents(project.store) == before


def test_what_gc_spared_for_a_writer_goes_the_next_time(project):
    at_sizes(project, 16, 24)
    for seed in (50, 51):
        write_files(project.source, {"cat/1.jpg": jpeg(seed)})
        project.run()
    ledger, before = Ledger(project.store), contents(project.store)
    with Lease(ledger.files, "writer", ledger.column_nodes()):
        gc(project, keep=1)
    assert contents(project.store) == before
    assert gc(project, keep=1).unpublished_bytes == 0
    assert len(arrays(project.store)) == 3


def test_of_unpublished_work_only_what_a_run_could_use_stays(project):
    for seed, stages in [(50, STAGES), (51, STAGES), (52, [])]:
        write_files(project.source, {"cat/1.jpg": jpeg(seed)})
        list(encode_shards(project.prepared(), ["00000"], stages))
    gc(project)
    assert len(arrays(project.store)) == 1
    assert project.run() == (1 + 6, 0)


def test_a_snapshot_that_was_marked_bad_and_restored_is_kept(project):
    at_sizes(project, 16, 32)
    record = project.store / "snapshots/000002/zarr.json"
    backup = record.read_bytes()
    os.truncate(record, 9)
    verify_store(project.store, repair=True)
    record.write_bytes(backup)
    assert gc(project, keep=1).kept_snapshots == [2]
    assert project.open().read("moments", [0]).shape == (1, 8, 4, 4)


def test_gc_in_another_process_sees_a_writer(project):
    project.run()
    with project.prepared().lease:
        collected = call(tool("latent-assets"), "gc", project.store)
    assert "A run is at work" in collected.stderr


def test_gc_takes_nothing_that_damage_hides_the_use_of(project):
    (reader,) = at_sizes(project, 32)
    values = reader.read("moments", range(10))
    os.truncate(next(project.store.glob("columns/*/*/00000/000001/zarr.json")), 9)
    next(project.store.glob("columns/*/*/00001/000001/zarr.json")).unlink()
    gc(project)
    np.testing.assert_equal(reader.read("moments", range(10)), values)

    os.truncate(project.store / "snapshots/000001/zarr.json", 9)
    with pytest.raises(DamagedStoreError, match="Run the recipe again"):
        gc(project, unpublished=True)
    assert len(arrays(project.store)) == 3


def test_gc_refuses_what_is_no_store(project):
    before = contents(project.source)
    with pytest.raises(StoreError, match="something other"):
        collect_garbage(Ledger(project.source))
    with pytest.raises(StoreError, match="no store at"):
        gc(project)
    assert contents(project.source) == before
    assert not project.store.exists()
