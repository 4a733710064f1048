"""A dataset on the Hugging Face Hub can be a source."""

import json
import re

import pytest

from latent_assets.errors import RemoteError, SourceUnavailableError
from latent_assets.pipeline import STAGES, encode_shards, list_recipe_source, publish
from latent_assets.recipe import load_recipe
from latent_assets_tests.cli.calling import invoke
from latent_assets_tests.datasets import (
    as_image_column,
    call,
    jpeg,
    tool,
    write_parquet,
    write_tar,
    write_zip,
)
from latent_assets_tests.views import same, view

DATASET = "hf://datasets/owner/name"
CLASSES = {f"train/{c:03}/{n}.jpg": b"x" for c in range(300) for n in range(4)}


def listed(project, source):
    return list_recipe_source(load_recipe(project.recipe_file(source=source))).files["files"]


@pytest.mark.parametrize(
    ("location", "most_calls"),
    [("train", 5), ("train/*/*.jpg", 25), ("train/**/*.jpg", 25), ("train/{000..299}", 60)],
)
def test_hundreds_of_class_folders_take_few_calls(project, hub, location, most_calls):
    hub.commit(CLASSES | {f"test/{n}.jpg": b"x" for n in range(3000)})
    assert [f"train/{key}" for key in listed(project, f"{DATASET}/{location}")] == list(CLASSES)
    assert hub.api_calls() <= most_calls


@pytest.mark.parametrize("location", ["*/images/*.jpg", "{000..099}/images"])
def test_a_pattern_that_goes_on_below_the_class_folders_takes_few_calls(project, hub, location):
    files = {f"train/{number:03}/images/0.jpg": b"x" for number in range(100)}
    hub.commit(files | {"test/0.jpg": b"x"})
    assert [f"train/{key}" for key in listed(project, f"{DATASET}/train/{location}")] == list(files)
    assert hub.api_calls() <= 60
    assert not any(re.search(r"/tree/\w+\?.*recursive=true", p, re.I) for p in hub.requests)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_reads_the_commit_that_it_listed_and_the_next_sees_the_new_one(project, hub, workers):
    project.run(store="disk.zarr")
    hub.commit(project.files)
    prepared = project.prepared(source=DATASET, num_workers=workers)
    hub.commit(project.files | {"cat/0.jpg": jpeg(50)})
    list(encode_shards(prepared, prepared.shards, STAGES))
    assert publish(prepared).complete
    assert same(view(project.store), view(project.folder / "disk.zarr"))
    assert project.run(source=DATASET) == (1, 0)


def test_a_commit_that_changes_no_sample_makes_a_run_read_nothing(project, hub):
    hub.commit(project.files)
    project.run(source=DATASET)
    hub.commit(project.files | {"README.md": b"Cats and dogs."})
    hub.requests.clear()
    assert project.run(source=DATASET) == (0, 0)
    assert hub.api_calls() == len(hub.requests)
    assert project.open().version == 1


@pytest.mark.parametrize(
    ("spelling", "ref"),
    [
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("~parquet", "refs/convert/parquet"),
        ("refs%2Fconvert%2Fparquet", "refs/convert/parquet"),
        ("refs/pr/12", "refs/pr/12"),
        ("v1.0", "v1.0"),
    ],
)
def test_a_revision_is_read_as_the_hub_spells_it(project, hub, spelling, ref):
    hub.commit({"data/main.jpg": b"x"})
    hub.commit({"data/wanted.jpg": b"x"}, ref)
    assert listed(project, f"{DATASET}@{spelling}/data") == ["wanted.jpg"]
    assert listed(project, f"{DATASET}@{spelling}") == ["data/wanted.jpg"]


def test_a_revision_that_does_not_exist_is_named(project, hub):
    hub.commit(project.files)
    result = invoke("plan", project.recipe_file(source=f"{DATASET}@~parquet"))
    assert "@~parquet: the hub answers 404. Check the name and the revision" in result.stderr


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_fails_once_is_repeated(project, hub, status):
    hub.commit(project.files)
    hub.fault = lambda path: status if hub.requests.count(path) == 1 else None
    assert project.run(source=DATASET) == (10, 0)


@pytest.mark.parametrize("status", [404, 429, 500])
def test_a_listing_that_breaks_off_is_not_taken_for_whole(project, hub, status):
    hub.commit({f"{n}.jpg": b"x" for n in range(1001)})
    hub.fault = lambda path: status if "cursor" in path else None
    with pytest.raises(RemoteError):
        listed(project, DATASET)


@pytest.mark.parametrize("name", ["a.jpg", "a.txt", "b.tar", "b.zip", "b.parquet"])
def test_a_file_that_the_hub_fails_to_send_is_neither_absent_nor_damaged(project, hub, name):
    members = {"a.jpg": jpeg(0), "a.txt": b"A photo."}
    writers = {
        "b.tar": lambda path: write_tar(path, members),
        "b.zip": lambda path: write_zip(path, members),
        "b.parquet": lambda path: write_parquet(path, {"image": as_image_column(project.files)}),
    }
    archive = name in writers and {name: writers[name](project.folder / name).read_bytes()}
    hub.commit(archive or members)
    hub.fault = lambda path: 503 if "/resolve/" in path and path.endswith(name) else None
    prepared = project.prepared(source=DATASET)
    with pytest.raises(SourceUnavailableError, match=r"the request failed \(503\)"):
        [sample.read() for sample in prepared.source("00000").samples()]


def test_the_command_line_reads_parquet_files_on_the_hub(project, hub):
    captions = [f"photo {number}" for number in range(10)]
    columns = {"image": as_image_column(project.files), "text": captions}
    names = [f"data/{split}-00000-of-00001.parquet" for split in ("train", "test")]
    hub.commit({name: write_parquet(project.folder / name, columns).read_bytes() for name in names})
    project.run(source="data/train-*")
    recipe = project.recipe_file(source=f"{DATASET}/data/train-*")
    result = call(tool("latent-assets"), "run", recipe, "--json")
    assert result.returncode == 0, result.stderr
    # Every row has the hash of the file on disk.
    assert (json.loads(result.stdout)["encoded"]["vae_moments"], project.open().version) == (0, 2)
    assert project.open().captions == captions

    recipe = project.recipe_file(source="hf://datasets/owner/nme")
    assert "the hub answers 404. Check" in call(tool("latent-assets"), "plan", recipe).stderr
