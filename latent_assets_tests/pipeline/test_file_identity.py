"""A name that comes to lead to another file of the same size and times is noticed."""

import os
import shutil
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from latent_assets.pipeline import STAGES, encode_shards, prepare_pending_work, publish
from latent_assets.pipeline.stages.write import ShardWriter
from latent_assets.recipe import load_recipe
from latent_assets.sources import stamps
from latent_assets.sources.loose import SourceFile
from latent_assets_tests.datasets import encoded, picture, spy, write_files, write_tar


def bitmap(seed):
    return encoded(picture(seed).resize((40, 40)), "BMP")


def as_if(monkeypatch, inode_of):
    """All files get the same times, as after unpacking, and the inode numbers given."""
    pack = stamps.packed_status

    def packed(status):
        times = {"st_mtime_ns": 7, "st_ctime_ns": 7}
        return pack(SimpleNamespace(st_size=status.st_size, st_ino=inode_of(status), **times))

    monkeypatch.setattr(stamps, "packed_status", packed)


@pytest.fixture
def project(project, monkeypatch):
    as_if(monkeypatch, lambda status: status.st_ino)
    shutil.rmtree(project.source)
    names = [f"{folder}/{n}.bmp" for folder in ("cat", "dog") for n in range(3)]
    write_files(project.source, {name: bitmap(seed) for seed, name in enumerate(names)})
    return project


def assert_equal_to_a_fresh_build(project):
    found, captions = project.by_key(), project.open().captions
    shutil.rmtree(project.store)
    project.run()
    assert captions == project.open().captions
    expected = project.by_key()
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=1e-4)


def swap(folder, other):
    folder.rename(aside := folder.with_name("aside"))
    other.rename(folder)
    aside.rename(other)


def test_two_folders_swap_names(project):
    project.run()
    swap(project.source / "cat", project.source / "dog")
    project.run()
    assert_equal_to_a_fresh_build(project)


def test_a_slow_run_does_not_publish_what_it_read_before_a_swap(project, monkeypatch):
    slow, commit = project.prepared(shard_size=6), ShardWriter.commit

    def commit_after_a_later_run(writer, table):
        monkeypatch.setattr(ShardWriter, "commit", commit)
        swap(project.source / "cat", project.source / "dog")
        project.run()
        return commit(writer, table)

    monkeypatch.setattr(ShardWriter, "commit", commit_after_a_later_run)
    list(encode_shards(slow, slow.shards, STAGES))
    assert not publish(slow).complete
    assert_equal_to_a_fresh_build(project)


def test_a_schedule_sees_the_swap(project, monkeypatch):
    monkeypatch.setattr("latent_assets.sources.arrivals.SECONDS_AT_REST", 0)
    project.run()
    swap(project.source / "cat", project.source / "dog")
    assert prepare_pending_work(load_recipe(project.recipe_file())).shards == ["00000", "00001"]


@pytest.mark.parametrize("name", ["cat/7.bmp", "cat/0.txt", "packed.tar"])
def test_a_link_is_pointed_elsewhere(project, name):
    for number in (0, 1):
        contents = {"cat/7.bmp": bitmap(10 + number), "cat/0.txt": b"Cat %d." % number}
        pool = write_files(project.folder / f"pool{number}", contents)
        write_tar(pool / "packed.tar", {"a.bmp": bitmap(20 + number)})
    for number in (0, 1):
        (project.source / name).unlink(missing_ok=True)
        (project.source / name).symlink_to(project.folder / f"pool{number}" / name)
        with spy(SourceFile, "__call__") as read:
            project.run()
    assert {os.path.relpath(c.args[0].path, project.source) for c in read.call_args_list} <= {name}
    assert_equal_to_a_fresh_build(project)


def test_the_source_is_replaced_by_its_twin(project):
    project.run()
    names = [str(path.relative_to(project.source)) for path in project.source.rglob("*.bmp")]
    write_files(project.folder / "twin", {name: bitmap(30 + n) for n, name in enumerate(names)})
    assert project.run(source="twin") == (6, 0)


def test_a_mount_whose_inode_numbers_never_hold_still_publishes(project, monkeypatch):
    write_tar(project.source / "packed.tar", {"a.bmp": bitmap(20)})
    numbers = count(1)
    as_if(monkeypatch, lambda _: next(numbers))
    assert project.run() == (7, 0)
    assert project.run() == (0, 0)


def test_a_mount_with_new_inode_numbers_is_read_again_unless_the_recipe_says_not_to(
    project, monkeypatch, caplog
):
    caplog.set_level("INFO")
    project.run()
    as_if(monkeypatch, lambda status: status.st_ino + 1)
    with spy(SourceFile, "__call__") as read:
        assert project.run(check_inodes=False) == (0, 0)
        assert (read.call_count, project.open().version) == (0, 1)
        assert project.run() == (0, 0)
        assert project.run() == (0, 0)
        assert read.call_count == 6
    assert "set `check_inodes: false`" in caplog.text
