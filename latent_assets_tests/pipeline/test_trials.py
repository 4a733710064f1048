"""`limit` makes a trial on the plan's first samples, and a later full run keeps them."""

import json
import shutil

import dagster as dg
import pytest

from latent_assets.defs import definitions_from_environment
from latent_assets.pipeline import STAGES, ShardFailure, encode_shards, plan_shards, stored_crops
from latent_assets.recipe import load_recipe
from latent_assets.sources import arrivals
from latent_assets.sources.archives import ArchiveFiles
from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import (
    as_image_column,
    contents,
    jpeg,
    spy,
    write_files,
    write_parquet,
    write_tar,
    write_zip,
)
from latent_assets_tests.defs.daemon import Daemon
from latent_assets_tests.defs.materializing import materialize, materialized
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


def pack(project, kind):
    """Put the images into archives of 4, 4 and 2, with each label after all of the images."""
    shutil.rmtree(project.source)
    for start in (0, 4, 8):
        numbers, path = range(start, min(start + 4, 10)), project.source / f"{start}.{kind}"
        images = {f"{n}.jpg": jpeg(n) for n in numbers}
        if kind == "tar":
            write_tar(path, images | {f"{n}.cls": b"%d" % n for n in numbers})
        elif kind == "zip":
            labels = {"labels": [[f"{n}.jpg", n] for n in numbers]}
            write_zip(path, images | {"dataset.json": json.dumps(labels).encode()})
        else:
            write_parquet(path, {"image": as_image_column(images), "label": list(numbers)})


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("loose", 4), ("loose", 7), ("tar", 4), ("tar", 7), ("zip", 1), ("parquet", 6)],
)
def test_a_full_run_keeps_the_trial_and_ends_as_it_would_without(project, vae_folder, kind, limit):
    if kind != "loose":
        pack(project, kind)
    assert project.run(limit=limit) == (limit, 0)
    store, crops = project.open(), [reference.adm_crop(jpeg(n), 32) for n in range(limit)]
    assert [key.rpartition("/")[2] for key in store.keys] == [f"{n}.jpg" for n in range(limit)]
    labels = [int(n >= 6) if kind == "loose" else n for n in range(limit)]
    assert store.labels.tolist() == labels
    expected = reference.moments(vae_folder, crops)
    assert reference.worst_error(store.read("moments", range(limit)), expected) < 1e-4
    assert all((a == b).all() for a, b in zip(stored_crops(store), crops, strict=True))
    assert verify_store(project.store, repair=False) == []

    collect_garbage(Ledger(project.store), keep=1, unpublished=True)
    assert project.run() == (10 - limit, 0)
    project.run(store="direct.zarr")
    direct = project.folder / "direct.zarr"
    assert same(view(project.store), view(direct))
    assert Ledger(project.store).planned_shards() == Ledger(direct).planned_shards()


def test_a_trial_that_is_repeated_opens_no_archive_and_a_longer_one_builds_on_it(project):
    pack(project, "tar")
    project.run(limit=6)
    with spy(ArchiveFiles, "samples") as opened:
        assert project.run(limit=6) == (0, 0)
    assert (opened.called, project.open().version) == (False, 1)
    assert project.run(limit=7) == (1, 0)
    assert len(project.open()) == 7


def test_a_rejected_sample_counts_toward_the_limit(project):
    write_files(project.source, {"cat/1.jpg": b"no image"})
    assert project.run(limit=3, max_rejected=0.5) == (2, 0)
    store = project.open()
    assert (store.keys, list(store.rejects)) == (["cat/0.jpg", "cat/2.jpg"], ["cat/1.jpg"])
    assert not project.encode(limit=2, max_rejected=0.5)[1].complete


def test_a_limit_that_is_not_reached_makes_an_ordinary_run(project):
    project.run()
    (project.source / "cat/0.jpg").unlink()
    assert project.run(limit=50) == (0, 0)
    assert len(project.open()) == 9
    assert as_json("status", project.store)["limit"] is None


def test_a_trial_publishes_in_a_store_that_an_unfinished_run_has_planned(project):
    list(encode_shards(project.prepared(), ["00000", "00002"], STAGES))
    assert project.run(limit=5) == (1, 0)
    assert len(project.open()) == 5
    assert project.run() == (3, 0)


def test_a_broken_archive_fails_its_shard_in_a_trial(project):
    pack(project, "tar")
    archive = project.source / "4.tar"
    archive.write_bytes(archive.read_bytes()[:1000])
    results, coverage = project.encode(limit=6)
    assert isinstance(results["00001"], ShardFailure)
    assert coverage.missing == ["00001"]
    assert project.run(limit=4) == (0, 0)


def test_a_worker_stops_where_the_trial_does(project):
    pack(project, "tar")
    assert project.run(limit=3, devices="cpu,cpu") == (3, 0)


def test_the_commands_say_that_it_is_a_trial(project):
    recipe = project.recipe_file()
    forecast = as_json("plan", recipe, "--limit", 5)
    assert (forecast["to_encode"]["vae_moments"], forecast["withheld"]) == (5, None)
    result = invoke("run", recipe, "--max-images", 5, "--json")
    totals = json.loads(result.stdout)
    assert (totals["samples"], totals["limit"], totals["complete"]) == (5, 5, True)
    assert "holds a trial on the first 5 samples" in result.stderr
    assert "leaves out all but the first 5" in invoke("status", project.store).stdout
    assert as_json("plan", recipe)["to_encode"]["vae_moments"] == 5
    assert "limit is 0" in as_json("run", recipe, "--limit", 0, exit_code=2)["error"]


def test_a_trial_leaves_a_larger_store_that_is_up_to_date_untouched(project):
    project.run()
    before, result = contents(project.store), invoke("run", project.recipe_file(limit=5), "--json")
    totals = json.loads(result.stdout)
    assert (result.exit_code, totals["samples"], totals["complete"]) == (0, 10, False)
    assert "publishes nothing, because its limit of 5 would shrink snapshot 1" in result.stderr
    assert contents(project.store) == before


@pytest.mark.parametrize("kind", ["loose", "tar"])
def test_a_trial_of_a_new_column_on_a_larger_store_is_kept_but_not_published(project, kind):
    if kind != "loose":
        pack(project, kind)
    project.run()
    published, flipped = view(project.store), {"image": {"size": 32, "flip": True}}
    shown = invoke("plan", project.recipe_file(limit=5, **flipped)).stdout
    assert "publishes nothing" in shown
    assert "3 files left out by the limit" in shown
    results, coverage = project.encode(limit=5, **flipped)
    assert sum(result.encoded("vae_moments") for result in results.values()) == 5
    assert (coverage.complete, coverage.snapshot) == (False, None)
    collect_garbage(Ledger(project.store), keep=1)
    assert same(view(project.store), published)
    assert project.run(**flipped) == (5, 0)


def test_the_assets_have_only_the_trials_partitions(project, monkeypatch):
    pack(project, "tar")
    recipe = project.recipe_file(limit=5, min_psnr=0)  # The test's VAE is not trained.
    assert plan_shards(load_recipe(recipe)) == ["00000", "00001"]
    monkeypatch.setenv("LATENT_ASSETS_RECIPE", str(recipe))
    result = materialize(definitions_from_environment(dg.BackfillPolicy.single_run()), last="00001")
    assert all(check.passed for check in result.get_asset_check_evaluations())
    statistics = materialized(result)["channel_stats", None]
    assert (statistics["published"], statistics["samples"], statistics["limit"]) == (True, 5, 5)


def test_the_schedule_runs_a_trial_once_and_never_tries_to_shrink_the_store(project, monkeypatch):
    monkeypatch.setattr(arrivals, "SECONDS_AT_REST", 0)
    project.settings["limit"] = 4
    with dg.instance_for_test() as instance:
        daemon = Daemon(project, instance)
        assert daemon.work() == [([0], True)]
        assert daemon.work() == []
        project.run(limit=None)
        project.recipe_file()
        assert daemon.work() == []
    assert len(project.open()) == 10
