"""`plan --time` runs real passes here, which are timed by a clock that only models advance."""

import re
import tempfile
from types import SimpleNamespace

import pytest

from latent_assets.errors import RecipeError
from latent_assets.models.runner import Runner
from latent_assets.pipeline import forecast, preparation, prepare_dry_run
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.estimate import duration
from latent_assets.pipeline.estimate import forecast as forecasting
from latent_assets.pipeline.fleet import LocalSlot
from latent_assets.recipe import load_recipe
from latent_assets_tests import seeded
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import contents, jpeg, write_files, write_tar
from latent_assets_tests.sounds import noise, sound_file

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

SECONDS_CHOOSING = 40


@pytest.fixture
def clock(monkeypatch):
    """A model takes `cost` seconds for each sample, and the first batch also chooses a form."""
    clock = SimpleNamespace(now=0.0, keys=[], cost=lambda sample: 1.0)
    start = Runner.start

    def timed_start(runner, inputs, keys):
        clock.now += sum(map(clock.cost, inputs)) + (0 if clock.keys else SECONDS_CHOOSING)
        clock.keys += keys
        return start(runner, inputs, keys)

    monkeypatch.setattr(Runner, "start", timed_start)
    choosing = property(lambda _: SECONDS_CHOOSING if clock.keys else 0)
    monkeypatch.setattr(ModelPool, "seconds_choosing", choosing)
    for module in (duration, preparation, forecasting):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def timed(project, **changes):
    return forecast(prepare_dry_run(load_recipe(project.recipe_file(**changes))), timed=True)


def foretell_and_run(project, clock, **changes):
    """Return the estimate, the keys that were encoded for it, and how long the run then took."""
    clock.now, clock.keys = 0.0, []
    seconds, keys = timed(project, **changes)["seconds"], clock.keys
    clock.now, clock.keys = 0.0, []
    project.run(**changes)
    return seconds, keys, clock.now


def test_a_few_batches_from_all_over_the_source_foretell_the_run(project, clock):
    write_files(project.source, {f"dog/{n}.jpg": jpeg(n) for n in range(10, 60)})
    seconds, keys, taken = foretell_and_run(project, clock, shard_size=30)
    assert seconds == pytest.approx(taken) == SECONDS_CHOOSING + 60
    assert len(keys) == len(set(keys)) < 20
    assert set(keys) - set(project.open().keys[:30])


def test_each_column_counts_for_the_rows_that_it_lacks(project, clock):
    project.run()
    write_files(project.source, {f"dog/{n}.jpg": jpeg(n) for n in range(10, 15)})
    seconds, _, taken = foretell_and_run(project, clock, image={"size": 32, "flip": True})
    assert seconds == pytest.approx(taken) == SECONDS_CHOOSING + 5 + 15


def test_a_trial_on_archives_is_foretold(project, clock):
    for start in (0, 8):
        members = {f"{n}.jpg": jpeg(n) for n in range(start, start + 8)}
        write_tar(project.folder / f"tars/{start}.tar", members)
    seconds, _, taken = foretell_and_run(project, clock, source="tars", limit=13)
    assert seconds == pytest.approx(taken) == SECONDS_CHOOSING + 13


def test_clips_count_by_their_length(project, clock, oobleck_folder):
    hops = [2, 2, 2, 2, 2, 40]
    clips = {f"{n}.wav": sound_file(noise(2048 * hop, seed=n)) for n, hop in enumerate(hops)}
    write_files(project.folder / "sounds", clips)
    project.settings |= {"source": "sounds", "image": None, "audio": {}, "batch_size": 1}
    project.settings |= {"shard_size": 3, "vae": {"model": str(oobleck_folder)}}
    clock.cost = lambda clip: 10 * clip.shape[-1] / 2048
    seconds, _, taken = foretell_and_run(project, clock)
    assert seconds == pytest.approx(taken, rel=0.25)


def test_captions_are_timed_when_only_their_column_is_lacking(project, clock):
    captions = {key.replace(".jpg", ".txt"): f"This is {key}".encode() for key in project.files}
    write_files(project.source, captions)
    project.run()
    text = [{"name": "t5", "model": "google-t5/t5-small"}]
    seconds, _, taken = foretell_and_run(project, clock, text=text)
    assert seconds - SECONDS_CHOOSING == pytest.approx(taken - SECONDS_CHOOSING, rel=0.25)
    assert taken > SECONDS_CHOOSING + 10


def test_several_gpus_share_the_encoding_but_not_more_than_there_are_shards(
    project, clock, monkeypatch
):
    # The first slot is named as a CPU, so that the batches are timed here.
    slots = [LocalSlot(f"cpu:{n}", 1, None, selector=str(n)) for n in range(4)]
    monkeypatch.setattr(duration, "local_slots", lambda _: slots)
    with pytest.raises(RecipeError, match="CUDA_VISIBLE_DEVICES=0,1,2,3"):
        timed(project)
    monkeypatch.setattr(LocalSlot, "suits_this_process", True)
    timing = timed(project)["timing"]
    assert (timing["devices"], timing["encoding"]) == (3, pytest.approx((10 - 3) / 3))


def test_the_command_gives_the_duration_and_leaves_nothing_behind(project, monkeypatch):
    (scratch := project.folder / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    recipe = project.recipe_file()
    before = contents(project.folder)
    assert "seconds" not in as_json("plan", recipe)
    shown = invoke("plan", recipe, "--time").stdout
    assert re.search(r"It would take about \d.* judged by \d+ samples on cpu", shown)
    assert contents(project.folder) == before
    assert not project.store.exists()

    project.run()
    found = as_json("plan", recipe, "--time")
    assert (found["timing"]["samples_timed"], found["seconds"]) == (0, found["timing"]["start_up"])


def test_a_model_that_fails_is_reported_as_a_failure(project, tmp_path):
    broken = seeded.save_vae(tmp_path / "broken")
    seeded.edit_weights(broken, lambda w: w["encoder.conv_in.weight"].fill_(float("nan")))
    found = timed(project, vae={"model": str(broken)})
    assert found["seconds"] is None
    assert "NaN or infinity" in found["failures"][0]


@pytest.mark.parametrize(
    ("call", "message"), [(["run"], "belongs to `plan`"), (["plan", "--ray", "auto"], "on Ray")]
)
def test_calls_that_cannot_be_timed(project, call, message):
    assert message in as_json(*call, project.recipe_file(), "--time", exit_code=2)["error"]
