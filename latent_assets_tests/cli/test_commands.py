import json
import os

import dagster as dg
import pytest

from latent_assets import open_store
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import contents, jpeg, python_examples, write_files, write_tar


def test_the_demo_and_the_manuals_examples_on_it(demo, monkeypatch):
    monkeypatch.chdir(demo.folder)
    result = demo.result
    store = open_store("latent-assets-demo/demo.zarr")
    assert (len(store), len(store.snapshot.shards), len(store.columns)) == (32, 4, 4)
    assert f"{store.stats('latents').std[0]:.4f}" in result.stdout
    assert "demo model" in result.stderr
    assert "\nTry next:\n" in result.stdout
    assert as_json("run", "latent-assets-demo/recipe.yaml")["encoded"] == {
        "vae_moments": 0,
        "encoder_features": 0,
    }

    names = {}
    for example in python_examples("reading.md"):
        exec(example, names)
    assert names["batch"]["features"]["dinov2-vit-s"].shape == (8, 256, 384)


def test_the_demo_leaves_other_files_alone(project):
    project.recipe_file()
    before = contents(project.folder)
    assert invoke("demo", project.folder).exit_code == 2
    assert contents(project.folder) == before


def test_run_reports_counts_and_progress(project):
    write_files(project.source, {"cat/empty.jpg": b""})
    result = invoke("run", project.recipe_file(), "--json")
    totals = json.loads(result.stdout)
    assert totals.pop("bottleneck") in totals.pop("seconds")
    assert [form["columns"] for form in totals.pop("forms")] == [["moments"]]
    assert totals == {
        "samples": 10,
        "rejected": 1,
        "complete": True,
        "snapshot": 1,
        "encoded": {"vae_moments": 10, "encoder_features": 0},
        "added": 10,
        "removed": 0,
        "dropped_columns": [],
        "precision": {"moments": "float32"},
        "redone": 0,
    }
    assert "100% 10 samples" in result.stderr
    assert "left" in result.stderr


def test_options_stand_in_for_a_recipe(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    options = ["--vae-path", "builtin:tiny", "--num-workers", 0]
    assert (
        as_json("run", "--source", "images/dog", "--store", "store.zarr", *options)["samples"] == 4
    )
    assert project.open().read("moments", [0]).shape == (1, 8, 32, 32)


def test_a_path_in_an_option_starts_at_the_working_directory(project, monkeypatch):
    (project.folder / "elsewhere").mkdir()
    monkeypatch.chdir(project.folder / "elsewhere")
    as_json("run", project.recipe_file(), "--store", "here.zarr")
    assert len(open_store("here.zarr")) == 10


def test_a_run_is_recorded_in_dagster_home(project, monkeypatch):
    home = write_files(project.folder / "home", {"dagster.yaml": b"telemetry: {enabled: false}"})
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    as_json("run", project.recipe_file())
    with dg.DagsterInstance.get() as instance:
        assert len(instance.get_materialized_partitions(dg.AssetKey("vae_moments"))) == 3


@pytest.mark.parametrize(
    ("changes", "exit_code", "message"),
    [
        ({"sorce": "x"}, 2, "Did you mean 'source'"),
        ({"image": {"size": 250}}, 2, "Use 248 or 256"),
        ({"source": "absent"}, 1, "does not exist"),
        ({"store": "images/cat"}, 1, "holds something other"),
        ({"vae": {"model": "images"}}, 1, "has no config.json"),
    ],
)
def test_an_error_is_one_message_and_an_exit_code(project, changes, exit_code, message):
    result = invoke("run", project.recipe_file(**changes))
    assert (result.exit_code, result.stdout) == (exit_code, "")
    line = result.stderr.splitlines()[-1]
    assert line.startswith("error: ")
    assert message in line


def test_a_dagster_home_that_does_not_exist(project, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(project.folder / "absent"))
    assert "DAGSTER_HOME" in as_json("run", project.recipe_file(), exit_code=1)["error"]


def test_a_failed_run_still_prints_json(project):
    write_tar(project.source / "good.tar", {"x.jpg": jpeg(0)})
    write_files(project.source, {"bad.tar": b"x" * 600})
    report = as_json("run", project.recipe_file(), exit_code=1)
    assert (report["samples"], report["complete"]) == (11, False)
    assert "bad.tar is cut short or damaged" in report["error"]


def test_status(project):
    project.prepared()
    assert as_json("status", project.store)["shards"] == {"planned": 3, "read": 0, "published": 0}
    assert "Nothing is published" in invoke("status", project.store).stdout

    write_files(project.source, {"cat/[red]:cat:\x1b.jpg": b""})
    project.run()
    status = as_json("status", project.store)
    assert (status["samples"], status["rejected"], status["complete"]) == (10, 1, True)
    assert status["columns"]["moments"]["shapes"] == [[8, 4, 4]]
    assert status["statistics"]["latents"]["std"] == project.open().stats("latents").std.tolist()
    assert r"cat/[red]:cat:\x1b.jpg" in invoke("status", project.store).stdout
    assert invoke("status", project.folder / "absent").exit_code == 1


def test_verify(project):
    project.run()
    assert as_json("verify", project.store) == {"damage": []}
    os.truncate(next(project.store.rglob("c.0*")), 10)
    assert len(as_json("verify", project.store, "--repair", exit_code=1)["damage"]) == 1
    assert project.run()[0] > 0


def test_plan(project):
    result = invoke("plan", project.recipe_file())
    assert "10 files added" in result.stdout
    assert "A run would write 6.8 kB, to 3 of 3 shards" in result.stdout
    assert not project.store.exists()
    project.run()
    assert "Nothing to encode." in invoke("plan", project.recipe_file()).stdout
    larger = ["plan", project.recipe_file(), "--resolution", 64]
    assert "image.size 32 → 64" in invoke(*larger).stdout
    assert as_json(*larger)["to_encode"] == {"vae_moments": 10, "encoder_features": 0}


def test_the_totals_of_a_run_that_touches_few_shards(project):
    project.run()
    write_files(project.source, {"cat/0.jpg": jpeg(51), "dog/9.jpg": jpeg(52)})
    report = as_json("run", project.recipe_file())
    assert (report["samples"], report["encoded"]["vae_moments"]) == (10, 2)


@pytest.mark.usefixtures("blind_quick_check")
def test_rehash(project):
    project.run()
    write_files(project.source, {"cat/5.jpg": jpeg(50)})
    assert as_json("plan", project.recipe_file())["changes"] == []
    assert as_json("plan", project.recipe_file(), "--rehash")["changes"] == ["1 file changed"]
    assert as_json("run", project.recipe_file(), "--rehash")["encoded"]["vae_moments"] == 1


def test_gc(project):
    for size in (16, 32):
        project.run(image={"size": size})
    assert as_json("gc", project.store)["removed_files"] == 0
    assert "Would remove 15 files" in invoke("gc", project.store, "--keep", 1, "--dry-run").stderr
    assert as_json("gc", project.store, "--keep", 1)["removed_files"] == 15
    assert invoke("gc", project.store, "--keep", 0).exit_code == 2


def test_rejects_are_listed_even_if_they_held_back_publishing(project):
    project.run()
    write_files(project.source, {f"dog/{n}\t\n.jpg": b"" for n in range(12)})
    assert "status --rejects" in as_json("run", project.recipe_file(), exit_code=1)["error"]
    assert sorted(invoke("status", project.store, "--rejects").stdout.splitlines()) == sorted(
        f"dog/{n}\\t\\n.jpg\tthe file is empty" for n in range(12)
    )


def test_a_url_is_refused_where_only_a_path_will_do(project, monkeypatch):
    project.run()
    monkeypatch.chdir(project.folder)
    url = "s3://key:secret@bucket/x.png"
    for command in [
        ("export", project.store, "--format", "edm2", "--out", url),
        ("preview", project.store, "--out", url),
        ("import", url, "--format", "edm2", "--store", "new", "--preset", "edm2-512"),
    ]:
        result = invoke(*command)
        assert (result.exit_code, "secret" in result.stderr) == (2, False)
        assert "must be a local path" in result.stderr
