"""A store on S3 is read through a local cache. The stand-in for S3 records every request."""

import errno
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from latent_assets import (
    DamagedStoreError,
    LatentDataset,
    LatentLoader,
    RemoteError,
    StoreError,
    open_store,
)
from latent_assets.remote import s3
from latent_assets.store import cached_s3, disk_cache, writer
from latent_assets_tests.datasets import jpeg, write_files
from latent_assets_tests.processes import started
from latent_assets_tests.servers.test_s3_variants import (  # noqa: F401
    aws_environment,
    refusal,
    server,
)
from latent_assets_tests.store.building import column, publish_shards, random_rows
from latent_assets_tests.training.test_pairs import paired_project

pytestmark = pytest.mark.servers

ROWS = random_rows(48, 2, 1023)  # With its checksum, a row takes exactly 4,096 bytes.
KEYS = [[f"{shard}/{n}.jpg" for n in range(24)] for shard in range(2)]


class Remote:
    """This store on the stand-in has a cache, and lists the requests since it was last asked."""

    def __init__(self, stand_in, folder):
        self.server, self.folder = stand_in, folder
        self.url, self.cache_dir = f"{stand_in.url}/store", folder / "cache"
        self._requests = []
        stand_in.filter = self._record

    def _record(self, request, ask_moto):
        self._requests.append((request.method, request.path, request.range))
        return ask_moto()

    def take_requests(self):
        taken, self._requests = self._requests, []
        return taken

    def publish(self, rows=ROWS, described=None, compression="none"):
        """Build a store on the disk, and upload it in the place of any that is there."""
        local = self.folder / "local"
        shutil.rmtree(local, ignore_errors=True)
        publish_shards(local, KEYS, [(described or column(), rows)], compression)
        for name in s3.list_folder(self.url, whole_tree=True).objects:
            s3.delete(f"{self.url}/{name}")
        for path in filter(Path.is_file, local.rglob("*")):
            s3.put(f"{self.url}/{path.relative_to(local)}", path.read_bytes())

    def open(self, size="10MB"):
        store = open_store(self.url, cache_dir=self.cache_dir, cache_size=size)
        self.take_requests()
        return store

    def entries(self):
        return [path for path in self.cache_dir.glob("*/*") if path.name != "usage"]

    def cached_bytes(self):
        return sum(path.stat().st_size for path in self.entries())

    def array_file(self, shard):
        names = s3.list_folder(self.url, whole_tree=True).objects
        return next(f"{self.url}/{n}" for n in names if f"/{shard}/" in n and "/c.0." in n)


@pytest.fixture
def remote(server, tmp_path):  # noqa: F811
    (remote := Remote(server, tmp_path)).publish()
    return remote


def read_epoch(store, seed=0, rows=range(48), expected=ROWS):
    for batch in np.random.default_rng(seed).permutation(rows).reshape(-1, 8):
        np.testing.assert_array_equal(store.read("moments", batch), expected[batch])
    assert store.keys == KEYS[0] + KEYS[1]


def block_requests(remote):
    """Return the sizes of the ranges that were asked for, apart from the small indexes."""
    spans = [asked.ranges[0] for _, _, asked in remote.take_requests() if asked]
    return [stop - start for start, stop in spans if stop - start > 4000]


def test_controls_and_masks_come_through_the_cache_and_a_lost_mask_raises(remote, vae_folder):
    project = paired_project(remote.folder, vae_folder)
    project.run(store=(url := f"{remote.server.url}/pairs"))
    project.run()
    cached = LatentDataset(url, cache_dir=remote.cache_dir, cache_size="10MB")
    expected = list(LatentLoader(LatentDataset(project.store), 4))
    for is_first_pass in (True, False):
        remote.take_requests()
        for found, local in zip(LatentLoader(cached, 4), expected, strict=True):
            for field in ("controls", "mask"):
                torch.testing.assert_close(found[field], local[field])
        assert bool(remote.take_requests()) == is_first_pass

    for name in s3.list_folder(url, whole_tree=True).objects:
        if name.startswith("columns/mask/") and "/c.0." in name:
            s3.delete(f"{url}/{name}")
    with pytest.raises(DamagedStoreError, match="shard 00000"):
        open_store(url, cache_dir=remote.folder / "empty", cache_size="10MB").read("mask", [0])


def test_a_second_epoch_makes_no_request_even_from_a_copy_or_a_later_opening(remote):
    store = remote.open()
    read_epoch(store)
    assert block_requests(remote) == [24 * 4096] * 2
    for reader in store, remote.open(), pickle.loads(pickle.dumps(store)):
        read_epoch(reader, seed=1)
        assert remote.take_requests() == []


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_sequences_in_several_files_and_blocks(remote, monkeypatch, compression):
    monkeypatch.setattr(writer, "FILE_BYTES", 5 * 256)
    monkeypatch.setattr(cached_s3, "BLOCK_BYTES", 2 * 256)
    clips = [random_rows(2, 5 + row) for row in range(48)]
    remote.publish(clips, column(sequence_axis=1), compression)
    for _ in range(2):
        store = remote.open()
        for row, clip in enumerate(clips):
            np.testing.assert_array_equal(store.read("moments", [row])[0], clip)
    assert remote.take_requests() == []


def test_readers_that_miss_together_fetch_a_block_once(remote):
    stores = [remote.open() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read_epoch, stores, range(4)))
    assert len(block_requests(remote)) == 2


@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "zeros", "lengthen", "delete"])
def test_a_damaged_entry_is_fetched_again(remote, harm):
    read_epoch(remote.open())
    for path in remote.cache_dir.glob("*/*"):
        data = path.read_bytes()
        harmed = {
            "flip": data[:9] + bytes([data[9] ^ 1]) + data[10:],
            "cut": data[:-1],
            "zeros": bytes(len(data)),
            "lengthen": b"x" + data,
        }
        path.unlink() if harm == "delete" else path.write_bytes(harmed.get(harm, b""))
    read_epoch(remote.open())
    assert len(block_requests(remote)) == 2
    read_epoch(remote.open())
    assert remote.take_requests() == []


def test_the_folder_may_be_deleted_while_it_is_in_use(remote):
    read_epoch(store := remote.open())
    shutil.rmtree(remote.cache_dir)
    read_epoch(store)
    remote.take_requests()
    read_epoch(store)
    assert remote.take_requests() == []


def test_damage_on_the_server_raises_and_is_not_remembered(remote):
    url = remote.array_file("00001")
    whole = s3.read(url)
    for harmed in None, whole[:-1], bytes([whole[0] ^ 1]) + whole[1:]:
        s3.delete(url) if harmed is None else s3.put(url, harmed)
        with pytest.raises(DamagedStoreError, match="shard 00001"):
            read_epoch(remote.open())
    s3.put(url, whole)
    read_epoch(remote.open())


def test_a_refusal_of_the_server_is_not_taken_for_a_fault_of_the_cache(remote, caplog):
    store = remote.open()
    store.read("moments", [0])
    max(remote.entries(), key=lambda path: path.stat().st_size).unlink()
    remote.server.filter = lambda *_: refusal(403, "AccessDenied")
    with pytest.raises(RemoteError, match="AccessDenied"):
        store.read("moments", [0])
    assert "cannot grow" not in caplog.text


def test_a_store_that_is_replaced_at_the_same_url_is_read_anew(remote):
    read_epoch(remote.open())
    time.sleep(1)  # These two snapshots are equal, and S3 gives times in whole seconds.
    remote.publish(ROWS + 1)
    read_epoch(remote.open(), expected=ROWS + 1)


def test_a_receipt_from_the_middle_of_an_upload_is_not_kept(remote, monkeypatch):
    monkeypatch.setattr(cached_s3.S3Files, "modified", lambda *_: 0)
    remote.open().stored_shape("moments", 0)
    remote.publish()
    with pytest.raises(DamagedStoreError, match="shard 00000"):
        read_epoch(remote.open())
    read_epoch(remote.open())


def test_a_dataset_that_does_not_fit_keeps_its_share_and_fetches_only_the_other_rows(remote):
    size = 30 * 4096
    store = remote.open(size)
    read_epoch(store)
    kept = set(remote.entries())
    for seed in 1, 2:
        remote.take_requests()
        read_epoch(store, seed)
        assert set(remote.entries()) == kept
        # The tables, the receipts and the indexes take six pages, and a block has three rows.
        assert len(block_requests(remote)) <= 48 - (30 - 6 - 3)
    assert remote.cached_bytes() <= size


def test_rows_that_are_no_longer_used_make_way(remote):
    size = 34 * 4096
    for rows in range(24), range(24, 48):
        read_epoch(store := remote.open(size), rows=rows)
        remote.take_requests()
        read_epoch(store, seed=1, rows=rows)
        assert remote.take_requests() == []
        assert remote.cached_bytes() <= size


def test_idle_rows_make_way_while_the_store_stays_open(remote, monkeypatch):
    read_epoch(store := remote.open(34 * 4096), rows=range(24))
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 2 * 3600 * 10**9)
    read_epoch(store, rows=range(24, 48))
    remote.take_requests()
    read_epoch(store, rows=range(24, 48))
    assert remote.take_requests() == []


def test_a_smaller_size_shrinks_the_cache_and_spares_other_files(remote):
    read_epoch(remote.open())
    (own := remote.cache_dir / ("a" * 32)).write_text("mine")
    remote.open("100KiB")
    assert remote.cached_bytes() <= 102_400
    assert own.read_text() == "mine"


def test_a_nearly_full_disk_is_left_alone(remote, monkeypatch, caplog):
    usage = shutil.disk_usage(remote.folder)._replace(total=10**12, free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    read_epoch(remote.open())
    assert remote.entries() == []
    assert caplog.text.count("its disk is nearly full") == 1


def test_a_write_that_fails_costs_only_a_warning(remote, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk_cache, "open", fail, raising=False)
    read_epoch(remote.open())
    assert remote.entries() == []
    assert caplog.text.count("No space left on device") == 1


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_reader_that_is_killed_or_suspended_in_a_download_harms_nobody(
    remote, monkeypatch, signal_number
):
    if signal_number == signal.SIGSTOP:
        monkeypatch.setattr(disk_cache, "_LOCK_SECONDS", 0.2)
    record, downloading, stopped = remote.server.filter, threading.Event(), threading.Event()

    def stall(request, ask_moto):
        if request.range and request.range.ranges[0][0] == 0 and not downloading.is_set():
            downloading.set()
            stopped.wait(60)
        return record(request, ask_moto)

    remote.server.filter = stall
    script = """import sys, latent_assets as la
la.open_store(sys.argv[1], cache_dir=sys.argv[2], cache_size="10MB").read("moments", [0])"""
    with started(sys.executable, "-c", script, remote.url, remote.cache_dir) as reader:
        assert downloading.wait(60)
        reader.send_signal(signal_number)
        stopped.set()
        read_epoch(remote.open())
        read_epoch(remote.open())
        assert remote.take_requests() == []
        reader.kill()


def test_a_folder_that_cannot_be_made_is_named(remote):
    remote.cache_dir.write_text("a file")
    with pytest.raises(StoreError, match=r"cannot keep a cache in .*Set cache_dir"):
        remote.open()


def test_zarr_and_xarray_read_through_the_cache(remote):
    for store in open_store(remote.url), remote.open(), remote.open():
        remote.take_requests()
        np.testing.assert_array_equal(store.as_zarr()["moments"][20:30], ROWS[20:30])
        np.testing.assert_array_equal(store.to_xarray()["moments"], ROWS)
        assert store.index("1/2.jpg") == 26
    assert remote.take_requests() == []


def test_a_new_snapshot_keeps_the_blocks_of_unchanged_shards(remote, project):
    url = f"{remote.server.url}/grown"
    for total in 10, 11:
        write_files(project.source, {"dog/new.jpg": jpeg(50)} if total > 10 else {})
        project.run(store=url)
        store = open_store(url, cache_dir=remote.cache_dir, cache_size="10MB")
        remote.take_requests()
        store.read("moments", range(total))
    arrays = {path.split("/")[-3] for _, path, asked in remote.take_requests() if asked}
    assert arrays == {store.snapshot.shards[-1].name}


@pytest.mark.parametrize("workers", ["none", "fork", "spawn"])
def test_a_loaders_later_epochs_make_no_request(remote, project, workers):
    url = f"{remote.server.url}/photos"
    project.run(store=url)
    options = {} if workers == "none" else {"num_workers": 2, "multiprocessing_context": workers}

    def loader(**cache):
        dataset = LatentDataset(url, **cache)
        return LatentLoader(dataset, batch_size=3, seed=0, **(options if cache else {}))

    def epoch(batches):
        return [(batch["key"], batch["latents"].tolist()) for batch in batches]

    plain = loader()
    expected = [epoch(plain) for _ in range(3)]
    first, later = (loader(cache_dir=remote.cache_dir, cache_size="10MB") for _ in range(2))
    remote.take_requests()
    assert epoch(first) == expected[0]
    assert remote.take_requests()
    assert [epoch(first), epoch(first)] == expected[1:]
    assert epoch(later) == expected[0]  # This loader's workers have read nothing before.
    assert remote.take_requests() == []
