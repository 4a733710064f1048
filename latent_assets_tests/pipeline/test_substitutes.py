"""A column that is stored in float32 satisfies a request for tf32."""

import shutil
import tarfile

import dagster as dg
import pytest
import yaml

from latent_assets.defs import definitions_from_environment
from latent_assets.pipeline import STAGES, encode_shards
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.recipe import load_recipe
from latent_assets.sources import arrivals
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import contents, jpeg, spy, write_files
from latent_assets_tests.defs.daemon import Daemon
from latent_assets_tests.defs.materializing import materialize, materialized
from latent_assets_tests.store.test_released import RELEASED

pytestmark = pytest.mark.usefixtures("networks_loaded_once")


@pytest.fixture
def released(project):
    """The first release wrote this store of four images with repa-256, which meant float32."""
    shutil.rmtree(project.source)
    with tarfile.open(RELEASED / "preset-in-float32.tar.xz") as archive:
        archive.extractall(project.folder, filter="data")
    project.settings = yaml.safe_load((project.folder / "recipe.yaml").read_text())
    assert load_recipe(project.recipe_file()).precision == "tf32"
    return project


def requested(project):
    """Return the precision that each published column was requested in."""
    return {c.name: c.settings["precision"] for c in project.open().snapshot.columns}


def computed(prepared):
    return {producer.column.name: producer.precision for producer in prepared.producers}


def test_the_commands_encode_nothing_of_a_released_store(released):
    recipe, before = released.recipe_file(), contents(released.store / "columns")
    columns = as_json("status", released.store)["columns"]
    assert as_json("plan", recipe)["shards_to_write"] == 0
    assert as_json("run", recipe)["encoded"]["vae_moments"] == 0
    assert contents(released.store / "columns") == before
    assert as_json("status", released.store)["columns"] == columns


def test_the_assets_encode_nothing_of_a_released_store(released, monkeypatch):
    monkeypatch.setenv("LATENT_ASSETS_RECIPE", str(released.recipe_file()))
    definitions = definitions_from_environment(dg.BackfillPolicy.single_run())
    events = materialized(materialize(definitions, last="00001"))
    assert [events["vae_moments", shard]["encoded"] for shard in ("00000", "00001")] == [0, 0]
    assert events["channel_stats", None]["published"]


def test_the_sensor_and_the_schedule_find_a_float32_store_up_to_date(released, monkeypatch):
    monkeypatch.setattr(arrivals, "SECONDS_AT_REST", 0)
    # Unpacking has changed the files' times, so the release's own request looks at them again.
    assert released.run(precision="float32") == (0, 0)
    with dg.instance_for_test() as instance:
        daemon = Daemon(released, instance)
        daemon.catch_up()
        assert daemon.materialized("vae_moments") == ["00000", "00001"]
        assert instance.get_latest_materialization_event(dg.AssetKey("channel_stats"))
        assert daemon.tick() == []


def test_workers_add_to_the_stored_column_beside_a_new_one(released):
    write_files(released.source, {"dog/new.jpg": jpeg(1)})
    prepared = released.prepared(image={"size": 32, "flip": True}, devices="cpu,cpu")
    with spy(ModelPool, "load") as prepared_here:
        (report,) = encode_shards(prepared, ["00002"], STAGES)
    assert not prepared_here.called
    assert [column.encoded for column in report.columns] == [1, 1]
    assert released.run() == (0, 0)


def test_each_column_is_decided_by_itself(released):
    flipped = {"image": {"size": 32, "flip": True}}
    write_files(released.source, {"dog/new.jpg": jpeg(1)})
    results, _ = released.encode(**flipped)
    counts = [[column.encoded for column in results[shard].columns] for shard in sorted(results)]
    assert counts == [[0, 2], [0, 2], [1, 1]]
    expected = {"moments": "float32", "moments_flip": "tf32"}
    assert requested(released) == computed(released.prepared(**flipped)) == expected


def test_an_unfinished_float32_run_is_continued(project):
    list(encode_shards(project.prepared(precision="float32"), ["00000"], STAGES))
    assert project.run(precision="tf32") == (6, 0)
    assert requested(project) == {"moments": "float32"}


def test_tf32_does_not_satisfy_float32_and_a_begun_float32_column_does_not_displace_it(project):
    assert project.run(precision="tf32") == (10, 0)
    (report,) = encode_shards(project.prepared(precision="float32"), ["00000"], STAGES)
    assert report.encoded("vae_moments") == 4
    assert project.run(precision="tf32") == (0, 0)
    assert requested(project) == {"moments": "tf32"}


def test_of_two_unpublished_columns_the_one_that_is_further_on_is_continued(project):
    list(encode_shards(project.prepared(precision="tf32"), ["00000", "00001"], STAGES))
    list(encode_shards(project.prepared(precision="float32"), ["00000"], STAGES))
    assert project.run(precision="tf32") == (2, 0)


def test_float32_stands_in_for_no_other_precision(project):
    project.run(precision="float32")
    for precision in ("auto", "float16", "bfloat16"):
        assert computed(project.prepared(precision=precision)) == {"moments": precision}
