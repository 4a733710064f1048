"""These tests imitate network mounts that refuse to sync."""

import errno
import os
import stat

import pytest

from latent_assets.errors import StoreError
from latent_assets.store.local_files import sync
from latent_assets_tests.cli.calling import as_json


def refuse_to_sync(monkeypatch, is_refused, number):
    real = os.fsync

    def fsync(descriptor):
        if is_refused(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_mount_that_cannot_sync_a_folder_takes_a_store_and_an_export(
    project, monkeypatch, number
):
    refuse_to_sync(monkeypatch, stat.S_ISDIR, number)
    assert project.run() == (10, 0)
    exported = as_json("export", project.store, "--format", "repa", "--out", project.folder / "out")
    assert exported["samples"] == 10


def test_a_disk_that_fails_to_sync_a_folder_stops_the_run(project, monkeypatch):
    refuse_to_sync(monkeypatch, stat.S_ISDIR, errno.EIO)
    with pytest.raises(StoreError, match="Input/output error"):
        project.run()


def test_a_file_that_cannot_be_synced_is_an_error(project, monkeypatch):
    refuse_to_sync(monkeypatch, stat.S_ISREG, errno.EINVAL)
    with pytest.raises(OSError, match="Invalid argument"):
        sync(project.source / "cat/0.jpg")
