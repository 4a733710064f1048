"""Every name that a package of a release exported keeps its arguments and its members."""

import inspect
import json
import pickle
import warnings
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image

from latent_assets.aliases import RENAMED_ARGUMENTS
from latent_assets_tests.interfaces import describe

RELEASES = [
    json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("released_names*"))
]
RELEASED = sorted({place for release in RELEASES for place in release})


def accepts(now, then):
    """Tell whether each call that fits the parameters `then` also fits the parameters `now`."""
    positional = [name.rstrip("=") for name in then if not name.startswith("*")]
    names_now, names_then = ({name.strip("*="): name for name in each} for each in (now, then))
    required = {name for name, marked in names_now.items() if not marked.endswith("=")}
    return (
        [name.rstrip("=") for name in now[: len(positional)]] == positional
        and names_then.keys() <= names_now.keys()
        and not any(names_then.get(name, "=").endswith("=") for name in required)
    )


@pytest.mark.parametrize("place", RELEASED)
def test_a_released_name_keeps_its_arguments_and_members(place):
    package, name = place.split(":")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        now = describe(getattr(import_module(package), name))
    for member, parameters in (pair for each in RELEASES for pair in each.get(place, {}).items()):
        assert member in now
        parameters = [RENAMED_ARGUMENTS.get(name, name) for name in parameters]
        assert accepts(now[member], parameters), f"{member}: {parameters} became {now[member]}"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("package", sorted({place.split(":")[0] for place in RELEASED}))
def test_a_star_import_gives_every_released_name_and_each_can_go_to_another_process(package):
    found = {}
    exec(f"from {package} import *", found)
    for place in RELEASED:
        if place.startswith(f"{package}:"):
            value = found[place.split(":")[1]]
            assert not inspect.ismodule(value)
            if inspect.isfunction(value) or inspect.isclass(value):
                assert pickle.loads(pickle.dumps(value)) == value


def test_a_program_for_the_first_release_still_runs_and_is_warned(project):
    from latent_assets import media, pipeline
    from latent_assets.recipe import load_recipe

    with pytest.warns(DeprecationWarning, match="is deprecated. Use") as caught:  # noqa: PT031
        job = pipeline.open_job(load_recipe(project.recipe_file()))
        job = pipeline.Job(
            job.recipe,
            job.ledger,
            outputs=job.outputs,
            origin=job.origin,
            loader=job.loader,
            shards=job.shards,
            fresh_stamps=job.fresh_stamps,
        )
        reports = list(pipeline.encode_shards(job=job, shards=job.shards, stages=pipeline.STAGES))
        assert reports[0].columns[0].output.column.name == "moments"
        assert pipeline.publish(job=job).samples == 10
        table = job.current_table("00000", job.source("00000").stamp()).record
        assert table.decoders == job.decoders
        assert job.receipt(output=job.outputs[0], shard="00000", table=table).record.rows == 4
        backlog = pipeline.Backlog(job.recipe)
        assert (backlog.shards, backlog.job.shards) == ([], job.shards)
        pipeline.fleet.Fleet(job=job, seats=pipeline.fleet.local_seats(["cpu"]), rows={})
        loader = media.BucketLoader("corrected", media.Buckets(64, 16, 4.0, True))
        _, _, frame = loader.load(project.files["cat/0.jpg"])
        assert isinstance(frame, media.Frame)
        assert pickle.loads(pickle.dumps(loader)).buckets.step == 16
        assert (job.outputs[0].storage, job.outputs[0].mirrored) == ("float32", False)
        assert pickle.loads(pickle.dumps(reports))[0].table == reports[0].table
        assert media.CROPS["adm"](Image.new("RGB", (9, 7)), 4).shape == (4, 4, 3)
    assert {each.filename for each in caught if each.category is DeprecationWarning} == {__file__}


def test_attributes_without_a_successor_keep_their_values(project):
    text = [{"name": "t5", "model": "google-t5/t5-small"}]
    prepared = project.prepared(image={"size": 64, "crop": "bucket", "step": 16}, text=text)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert (prepared.loader.decode, prepared.loader.buckets) == ("corrected", (64, 16, 4, True))
        assert prepared.outputs[-1].model.shape == (512, 6, None, None)
        assert [output.mirrored for output in prepared.outputs] == [False, False]
