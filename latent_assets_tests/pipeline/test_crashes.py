"""Wherever a writer stops, readers see a whole snapshot and the next run finishes the work."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from itertools import count

import psutil
import pytest

from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests.crashing import crashing_at
from latent_assets_tests.datasets import jpeg, write_files
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


def edit(project, seed=50):
    write_files(project.source, {"cat/1.jpg": jpeg(seed), f"dog/{seed}.jpg": jpeg(seed + 1)})
    (project.source / "dog/7.jpg").unlink(missing_ok=True)


class Rehearsal:
    """Repeats some work from one state of the store."""

    def __init__(self, project):
        self.project = project
        self.start = project.folder / "start.zarr"
        self.old = view(project.store)
        if self.old:
            shutil.copytree(project.store, self.start)
        project.run(store="undisturbed.zarr")
        self.new = view(project.folder / "undisturbed.zarr")

    def rewind(self):
        shutil.rmtree(self.project.store, ignore_errors=True)
        if self.old:
            shutil.copytree(self.start, self.project.store)

    def check_and_finish(self):
        """Returns whether readers saw the new snapshot already."""
        store = self.project.store
        seen = view(store)
        assert same(seen, self.old) or same(seen, self.new)
        if Ledger(store).exists():
            assert verify_store(store, repair=False) == []
        self.project.run()
        assert same(view(store), self.new)
        return same(seen, self.new)


@pytest.mark.parametrize("is_update", [False, True])
@pytest.mark.slow
def test_a_run_stopped_at_every_storage_operation(project, is_update):
    project.settings["shard_size"] = 5
    if is_update:
        project.run()
        edit(project)
    rehearsal, stops, published = Rehearsal(project), set(), set()
    for operation in count(1):
        rehearsal.rewind()
        with crashing_at(operation) as crashed:
            project.run()
        if not crashed:
            break
        stops.update(crashed)
        published.add(rehearsal.check_and_finish())
    assert stops == {"mkdir", "open", "write", "fsync", "link", "unlink", "utime"}
    assert published == {False, True}


def test_gc_stopped_at_every_storage_operation(project):
    project.settings["shard_size"] = 10
    project.run(image={"size": 40})
    for seed in (50, 60):
        edit(project, seed)
        project.run()
    rehearsal = Rehearsal(project)
    collect_garbage(Ledger(project.store), keep=1)
    collected = sorted(project.store.rglob("c.*"))
    for operation in count(1):
        rehearsal.rewind()
        with crashing_at(operation) as crashed:
            collect_garbage(Ledger(project.store), keep=1)
        if not crashed:
            break
        assert rehearsal.check_and_finish()
        collect_garbage(Ledger(project.store), keep=1)
        assert sorted(project.store.rglob("c.*")) == collected
    assert operation > 50


def run_when_told(project, connection):
    project.run(store=f"warm-{os.getpid()}.zarr", source="images/dog")
    connection.send("starting")
    project.run(num_workers=1)
    connection.send("done")
    time.sleep(60)


@pytest.mark.slow
def test_real_kills_at_random_moments(project):
    project.run()
    edit(project)
    write_files(project.source, {f"eel/{n}.jpg": jpeg(n) for n in range(100, 140)})
    rehearsal = Rehearsal(project)
    # Forked from a server that has made the imports, a writer starts in no time.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "latent_assets.models.vaes.networks"])

    def run_and_kill(wait):
        rehearsal.rewind()
        ours, theirs = processes.Pipe()
        writer = processes.Process(target=run_when_told, args=(project, theirs))
        writer.start()
        theirs.close()
        ours.recv()
        started = time.monotonic()
        wait(ours)
        elapsed, children = time.monotonic() - started, psutil.Process(writer.pid).children()
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        assert_all_end(children)
        has_written = len(list(project.store.rglob("c.*"))) > len(
            list(rehearsal.start.rglob("c.*"))
        )
        return elapsed, has_written, rehearsal.check_and_finish()

    duration, _, published = run_and_kill(lambda pipe: pipe.recv())
    assert published
    moments = random.Random(0)
    outcomes = [
        run_and_kill(lambda pipe: pipe.poll(moments.uniform(0, duration)))[1:] for _ in range(12)
    ]
    assert (True, False) in outcomes  # a kill between the first array and the snapshot


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
