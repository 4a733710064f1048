"""Damage to any file is named, never read as data, and mended."""

import os
import shutil
import warnings
from contextlib import suppress

import pytest
import zarr

from latent_assets import DamagedStoreError, open_store
from latent_assets.pipeline import STAGES, encode_shards
from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests.datasets import contents, jpeg, write_files
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def make_unreadable(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize("harm", [flip, cut, os.unlink, make_unreadable])
@pytest.mark.slow
def test_every_file_in_turn(project, harm):
    project.settings["shard_size"] = 5
    project.run()
    whole, backup = view(project.store), shutil.copytree(project.store, project.folder / "backup")
    files = sorted(contents(project.store))
    if harm is os.unlink:  # A crash may leave this mark out, and nothing is lost with it.
        files.remove(project.store / "snapshots/000001/confirmed/zarr.json")
    for path in files:
        shutil.rmtree(project.store)
        shutil.copytree(backup, project.store)
        harm(path)
        with suppress(DamagedStoreError):
            assert same(view(project.store), whole)
            assert not path.name.startswith("c.")
        harmed = contents(project.store)
        (message,) = verify_store(project.store, repair=False)
        assert str(path.relative_to(project.store)) in message or "plans/" in message
        assert contents(project.store) == harmed

        verify_store(project.store, repair=True)
        held_rows = path.match("columns/moments/*/*/*/*")
        assert project.run() == (5 if held_rows else 0, 0)
        assert verify_store(project.store, repair=False) == []
        assert same(view(project.store), whole)
        assert list(zarr.open_group(project.store, mode="r")["snapshots"].group_keys())
        collect_garbage(Ledger(project.store), keep=1)
        with warnings.catch_warnings(action="error"):
            assert zarr.open_group(project.store, mode="r").members(max_depth=None)


def test_a_lost_snapshot_does_not_bring_back_the_one_before(project):
    project.run()
    write_files(project.source, {"cat/1.jpg": jpeg(50)})
    project.run()
    (project.store / "snapshots/000002/zarr.json").unlink()
    with pytest.raises(DamagedStoreError, match="snapshots/000002"):
        open_store(project.store)
    assert project.run() == (0, 0)
    assert project.open().version == 3


def test_results_that_only_an_undone_change_would_use_are_checked_too(project):
    project.run()
    (older,) = project.store.glob("columns/*/*/00002/*/c.*")
    project.run(image={"size": 16})
    flip(older)
    assert len(verify_store(project.store, repair=True)) == 1
    assert verify_store(project.store, repair=False) == []
    assert project.run() == (2, 0)


def test_damage_is_not_carried_over(project, caplog):
    project.run()
    flip(*project.store.glob("columns/*/*/00000/*/c.*"))
    write_files(project.source, {"cat/0.jpg": jpeg(50)})
    assert project.run() == (4, 0)
    assert "cannot carry those rows over" in caplog.text
    project.run(store="fresh.zarr")
    assert same(view(project.store), view(project.folder / "fresh.zarr"))


def test_a_table_under_a_lost_ones_number_gives_a_reader_no_other_labels(project):
    project.run()
    reader = project.open()
    (project.store / "samples/00000/000001/zarr.json").unlink()
    write_files(project.source, {"ant/0.jpg": jpeg(50)})
    list(encode_shards(project.prepared(), ["00000"], STAGES))
    with pytest.raises(DamagedStoreError, match="not the one that was published"):
        reader.labels  # noqa: B018
    (message,) = verify_store(project.store, repair=False)
    assert "samples/00000/000001 is not the record that was published" in message


def test_a_deleted_column_gets_its_description_back(project):
    project.run()
    shutil.rmtree(project.store / "columns/moments")
    verify_store(project.store, repair=True)
    assert project.run() == (10, 0)
    (group,) = project.store.glob("columns/moments/*/")
    assert zarr.open_group(group, mode="r").attrs["conventions"]["size"] == 32


@pytest.mark.parametrize("repair", [False, True])
def test_gc_in_the_middle_of_verify(project, repair):
    for size in (16, 24, 32):
        project.run(image={"size": size})
    collections = []

    def collect(*_):
        collections.append(collect_garbage(Ledger(project.store), keep=1))

    assert verify_store(project.store, repair=repair, progress=collect) == []
    assert bool(collections[0].removed_files) != repair
