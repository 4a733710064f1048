import errno
import os
import shutil
from itertools import count
from unittest import mock

import numpy as np
import pytest

from latent_assets import StoreError
from latent_assets.errors import ModelError, RunError, SourceError
from latent_assets.media import ImageLoader
from latent_assets.pipeline import (
    STAGES,
    Observer,
    ShardFailure,
    encode_shards,
    publish,
    running,
)
from latent_assets_tests.datasets import contents, jpeg, write_files, write_tar
from latent_assets_tests.seeded import edit_weights


def test_a_broken_archive_fails_alone_and_holds_back_publishing(project):
    for first, name in [(0, "a"), (20, "c"), (40, "b")]:
        members = {f"{n}.jpg": jpeg(first + n) for n in range(20)}
        write_tar(project.folder / f"tars/{name}.tar", members)
    os.truncate(project.folder / "tars/b.tar", sum(map(len, members.values())))

    results, coverage = project.encode(source="tars")
    assert "b.tar is cut short" in results["00001"].reason
    assert (coverage.missing, coverage.samples) == (["00001"], 40)
    with pytest.raises(StoreError, match="no published snapshot"):
        project.open()
    write_tar(project.folder / "tars/b.tar", members)
    assert project.run(source="tars") == (20, 0)


def test_a_model_that_gives_nan_fails_the_shard_and_names_keys(project, vae_folder):
    folder = shutil.copytree(vae_folder, project.folder / "vae")
    edit_weights(folder, lambda tensors: tensors["quant_conv.bias"].fill_(np.nan))
    results, coverage = project.encode(vae={"model": "vae"})
    assert all(isinstance(result, ShardFailure) for result in results.values())
    assert "dog/8.jpg, dog/9.jpg" in results["00002"].reason
    assert len(coverage.missing) == 3


def test_links_and_pipes_are_rejected(project):
    (project.source / "cat/dead.jpg").symlink_to("gone")
    os.mkfifo(project.source / "cat/pipe.jpg")
    project.run(max_rejected=0.5)
    assert project.open().rejects == {
        "cat/dead.jpg": "a dead link",
        "cat/pipe.jpg": "not a regular file",
    }


def test_too_many_rejects_publish_nothing_and_lose_nothing(project):
    write_files(project.source, {"cat/a.jpg": b"", "cat/b.jpg": b""})
    with pytest.raises(RunError, match=r"2 of 12 samples .* cat/a.jpg \(the file is empty\)"):
        project.run()
    assert not (project.store / "snapshots").exists()
    assert project.run(max_rejected=0.2) == (0, 0)


def test_a_file_that_changes_before_publishing_holds_it_back(project):
    prepared = project.prepared()
    list(encode_shards(prepared, prepared.shards, STAGES))
    write_files(project.source, {"dog/9.jpg": jpeg(50)})
    assert publish(prepared).missing == ["00002"]


def test_a_folder_swapped_while_its_shard_is_read_is_not_trusted_afterwards(project, monkeypatch):
    path, aside, load = project.source / "cat", project.folder / "aside", ImageLoader.load

    def swap_and_load(loader, data):
        if not aside.exists():
            path.rename(aside)
            write_files(shutil.copytree(aside, path), {"3.jpg": jpeg(50)})
        return load(loader, data)

    with monkeypatch.context() as patch:
        patch.setattr(ImageLoader, "load", swap_and_load)
        assert project.encode()[1].missing == ["00000"]
    shutil.rmtree(path)
    aside.rename(path)  # which gives its files their old stamps back
    assert project.run() == (1, 0)


def test_a_file_that_keeps_changing_ends_its_shard_and_not_the_disk(project):
    project.run()
    prepared, seeds = project.prepared(image={"size": 32, "flip": True}), count(50)

    class Editor(Observer):
        def work_found(self, source_bytes):
            write_files(project.source, {"cat/1.jpg": jpeg(next(seeds))})

    results = encode_shards(prepared, prepared.shards, STAGES, Editor())
    (failure,) = [result for result in results if isinstance(result, ShardFailure)]
    assert (failure.shard, "keep changing" in failure.reason) == ("00000", True)
    assert next(seeds) == 54


def test_a_source_that_is_lost_leaves_the_store_as_it_was(project):
    project.run()
    before = contents(project.store)
    shutil.rmtree(project.source)
    project.source.mkdir()
    with pytest.raises(SourceError, match="holds no images"):
        project.run()
    assert contents(project.store) == before


def test_a_source_lost_during_a_run_makes_no_rejects(project):
    prepared = project.prepared(num_workers=1)
    shutil.rmtree(project.source / "dog")
    _, *failed = encode_shards(prepared, prepared.shards, STAGES)
    assert ["cannot read" in failure.reason for failure in failed] == [True, True]


def test_a_wrong_model_creates_no_store(project):
    with pytest.raises(ModelError):
        project.run(vae={"model": "./absent"})
    assert not project.store.exists()


def test_after_a_full_disk_only_unfinished_shards_are_redone(project, monkeypatch):
    prepared, fsync = project.prepared(), os.fsync
    results = encode_shards(prepared, prepared.shards, STAGES)
    next(results)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match=r"No space left on device.* `latent-assets gc`"):
        next(results)
    monkeypatch.setattr(os, "fsync", fsync)
    assert project.run() == (6, 0)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 50)])
def test_a_lost_plan_is_made_again_and_cannot_come_back(project, harm):
    project.run()
    write_files(project.source, {"cat/new.jpg": jpeg(50)})
    project.run()
    keys, plan = project.open().keys, project.store / "plans/000001/zarr.json"
    backup = plan.read_bytes()
    harm(plan)
    assert project.run() == (0, 0)
    assert project.open().keys == keys

    harm(project.store / "plans/000003/zarr.json")
    project.run(shard_size=100)
    plan.write_bytes(backup)
    project.run()
    assert project.open().keys == keys


def test_a_linked_folder_whose_disk_is_lost_is_an_error(project, caplog):
    (project.source / "dog").rename(project.folder / "disk")
    (project.source / "dog").symlink_to(project.folder / "disk")
    project.run()
    shutil.rmtree(project.folder / "disk")
    with pytest.raises(SourceError, match="dog held samples, but is now a dead link"):
        project.run()
    (project.source / "dog").unlink()
    project.run()
    assert "had 10 samples, and the new snapshot lacks 4 of them" in caplog.text


def test_an_older_run_cannot_publish_over_a_newer_one(project):
    older = project.prepared()
    write_files(project.source, {"cat/new.jpg": jpeg(50)})
    project.run()
    assert publish(older).samples == 11
    assert len(project.open()) == 11


@pytest.mark.parametrize(("faults", "waits"), [(2, [1, 5]), (4, [1, 5, 25])])
def test_a_fault_of_the_disk_is_retried_ever_later(project, monkeypatch, faults, waits):
    real, left = os.open, iter(range(faults))

    def failing(path, *arguments):
        if str(path).endswith("cat/5.jpg") and next(left, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", failing)
    monkeypatch.setattr(running, "SECONDS_BEFORE_RETRIES", (1, 5, 25))
    monkeypatch.setattr(running, "time", clock := mock.Mock(monotonic=lambda: 0))
    results, coverage = project.encode()
    assert [call.args[0] for call in clock.sleep.call_args_list] == [0, *waits]
    assert coverage.missing == (["00001"] if faults == 4 else [])
    assert coverage.complete or "Input/output error" in results["00001"].reason
