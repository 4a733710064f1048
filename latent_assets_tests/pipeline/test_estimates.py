"""`plan` foretells the clips, captions, controls and masks that a run then writes."""

import os

import pytest

import latent_assets as la
from latent_assets.media.video.pixels import FrameCutter
from latent_assets.pipeline.estimate import dry_run, probing
from latent_assets.pipeline.estimate.sizing import SizeEstimate
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import encoded, picture, spy, write_files, write_tar
from latent_assets_tests.fine_tuning import (
    CLIPS_BY_LENGTH,
    PAIR_SIDES,
    VIDEO,
    with_pairs,
    with_videos,
)
from latent_assets_tests.language_models import (
    CHAT_TEMPLATE,
    save_language_model,
    save_processor,
    tokenizer_of_bytes,
)
from latent_assets_tests.models.video_vaes import save_video_vae
from latent_assets_tests.pipeline.test_duration import clock, foretell_and_run, timed  # noqa: F401
from latent_assets_tests.pipeline.test_forecast import free, plan  # noqa: F401
from latent_assets_tests.videos import mp4

COUNTS = {"clips": 5, "files": 3, "frames": 33, "clips_by_length": CLIPS_BY_LENGTH}


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("qwen3"), tokenizer_of_bytes()
    tokenizer.chat_template = CHAT_TEMPLATE
    save_language_model(folder, "qwen3", tokenizer=tokenizer)
    return str(folder)


def assert_foretells(project, **changes):
    """Compare a plan with the first run, column by column, and return the plan."""
    planned = plan(project, **changes)
    assert project.run(**changes) == tuple(planned["to_encode"].values())
    written = {name: column["bytes"] for name, column in la.status(project.store).columns.items()}
    foretold = {name: column["bytes"] for name, column in planned["columns"].items()}
    assert foretold == pytest.approx(written, rel=0.01)
    return planned


def test_clips_are_counted_from_one_frame_of_each_video(project, tmp_path):
    save_video_vae(tmp_path / "wan")
    with_videos(project, first_frame=True).settings["vae"] = {"model": "wan"}
    with spy(FrameCutter, "cut") as cut:
        planned = plan(project)
    assert cut.call_count == 2
    assert planned.items() >= (COUNTS | {"is_estimate": False, "further_captions": 3}).items()
    assert list(planned["without_clips"]) == ["short.mp4", "wrong.mp4"]
    assert planned["without_clips"]["short.mp4"].startswith("too short: it fills 3 of the 5")
    assert "2 of 5 samples are rejected" in plan(project, max_rejected=0.1)["failures"][0]
    assert assert_foretells(project)["to_encode"]["vae_moments"] == 5

    shown = invoke("plan", project.recipe_file()).stdout
    assert "Video: 5 clips from 3 files, with 33 frames in all" in shown
    assert "9       80x48   3" in shown
    assert "short.mp4" in shown


def test_run_and_status_count_as_plan_does(project):
    recipe = with_videos(project).recipe_file(shard_size=2, limit=4)
    assert "a trial on the first 4 files." in invoke("plan", recipe).stdout
    report = la.run(recipe, progress=False)
    assert report.as_dict().items() >= COUNTS.items()
    assert "first 4 files: 5 clips from 3 files, 1 rejected. Encoded 5 for" in report.summary
    assert as_json("status", project.store).items() >= (COUNTS | {"limit": 4}).items()
    assert "all but the first 4 files." in invoke("status", project.store).stdout
    recipe = project.recipe_file(shard_size=2)
    la.run(recipe, part="2/3", progress=False)
    last = la.run(recipe, part="1/3", progress=False)
    assert (last.complete, last.clips, last.files) == (True, 5, 3)


def test_another_choice_of_clips_is_planned_without_decoding_them(project):
    with_videos(project).run()
    sliding = VIDEO | {"clips": "sliding", "stride": 3}
    with spy(FrameCutter, "cut") as cut:
        planned = plan(project, video=sliding)
    assert cut.call_count == 2
    # The long video fills 28 frames, so its clips start at 0, 3, ... 18. Three of them are stored.
    assert planned["clips_by_length"]["9"] == {"80x48": 7}
    assert project.run(video=sliding)[0] == planned["to_encode"]["vae_moments"] == 4


@pytest.mark.slow
def test_a_touched_video_whose_damage_only_decoding_shows_stays_rejected(project):
    data = bytearray(mp4(3.5, "-movflags +faststart", size="160x96"))
    middle = len(data) // 2
    data[middle : middle + 2000] = bytes(2000)
    write_files(with_videos(project).folder / "videos", {"damaged.mp4": data})
    project.run()
    assert "damaged.mp4" in project.open().rejects
    os.utime(project.folder / "videos/damaged.mp4", (0, 0))
    planned = plan(project)
    assert (planned["changes"], planned["shards_to_write"]) == ([], 0)


@pytest.mark.parametrize("is_packed", [False, True])
def test_many_videos_are_extrapolated_and_the_plan_says_so(project, monkeypatch, is_packed):
    monkeypatch.setattr(dry_run, "_MAX_BYTES_OF_VIDEOS_READ", 0)
    monkeypatch.setattr(probing, "_VIDEOS_PROBED_IN_ALL", 3)
    files = {f"{number:02}.mp4": mp4(3.5, size="160x96") for number in range(12)}
    if is_packed:
        write_tar(project.folder / "many/a.tar", files)
    else:
        write_files(project.folder / "many", files)
    with_videos(project).settings |= {"source": "many", "shard_size": 12}
    planned = plan(project)
    assert planned["clips"] == pytest.approx(36, rel=0.1 if is_packed else 0)
    assert (planned["is_estimate"], planned["files_probed"]) == (True, 3)
    assert planned["changes"] == ["1 archive added" if is_packed else "12 files added"]
    assert "extrapolated from 3 of the new files" in invoke("plan", project.recipe_file()).stdout


def test_the_check_of_the_room_has_the_plans_figure_and_decodes_no_clip(project, free):  # noqa: F811
    needed = plan(with_videos(project))["bytes"]
    free(needed - 1)
    with spy(FrameCutter, "cut") as cut, pytest.raises(la.StoreError, match="would write"):
        project.run()
    assert cut.call_count <= 4
    free(needed)
    assert project.run() == (5, 0)


def test_controls_that_changed_in_different_shards_add_up(project):
    with_pairs(project).settings["shard_size"] = 2
    project.run()
    edited = encoded(picture(7).resize(PAIR_SIDES[0]), "PNG")
    write_files(project.folder, {"negatives/3_cat/0.png": edited, "references/3_cat/2.png": edited})
    assert tuple(plan(project)["to_encode"].values()) == project.run() == (0, 0, 2, 0)


def test_the_samples_that_a_new_control_rejects_or_gives_back_are_foretold(project):
    negative, reference = with_pairs(project).settings["controls"]
    project.settings |= {"controls": [reference], "max_rejected": 0.5}
    project.run()
    write_files(project.folder, {"negatives/3_cat/1.png": encoded(picture(7).resize((9, 9)))})
    planned = plan(project, controls=[negative])
    assert planned["changes"] == ["1 file newly rejected"]
    assert "lacks 1 of them: 3_cat/1.png" in planned["losses"][0]
    assert "would fail" in plan(project, controls=[negative], max_rejected=0)["failures"][0]
    assert tuple(planned["to_encode"].values()) == project.run(controls=[negative]) == (0, 0, 3, 0)

    fitted = [negative | {"fit": "target"}]
    write_files(project.folder, {"targets/3_cat/1.png": encoded(picture(8).resize((64, 96)))})
    planned = plan(project, controls=fitted)
    assert tuple(planned["to_encode"].values()) == project.run(controls=fitted) == (1, 0, 4, 0)


@pytest.mark.parametrize("reads_all", [False, True])
def test_controls_and_masks_have_their_own_sizes(project, monkeypatch, reads_all):
    if not reads_all:
        monkeypatch.setattr(dry_run, "_MAX_PAIRS_READ", 3)
    planned = assert_foretells(
        with_pairs(project), image=project.settings["image"] | {"flip": True}
    )
    assert planned["columns"]["mask"]["bytes"] == 3 * 80 * 48 + 64 * 64 + 4 * 20
    assert (planned["samples_per_epoch"], planned["further_captions"]) == (12, 6)
    assert not planned["is_estimate"]
    shown = invoke("status", project.store).stdout
    assert "Samples in an epoch, with repeats: 12" in shown
    assert "Captions besides each sample's first: 6" in shown


@pytest.mark.parametrize(
    "text",
    [
        {"style": "qwen-image"},
        {"style": "flux2-klein", "layer": [1, 2, 3], "text_mask": True},
        {"template": "Draw this: {}", "drop": 5, "max_length": 20},
    ],
    ids=lambda text: text.get("style", "template"),
)
def test_every_caption_counts_with_its_stored_tokens(project, language_model, text):
    with_pairs(project).settings |= {"controls": None, "mask": None, "vae": "none"}
    planned = assert_foretells(project, text=[{"name": "lm", "model": language_model, **text}])
    assert planned["to_encode"]["text_embeddings"] == 10


@pytest.mark.slow
def test_the_captions_in_archives_are_counted(project, language_model):
    for shard in "ab":
        members = {f"{n}.jpg": data for n, data in enumerate(project.files.values())}
        members |= {
            f"{n}.txt": f"{shard} {n}\nanother caption {shard} {n}".encode() for n in (1, 2)
        }
        write_tar(project.folder / f"tars/{shard}.tar", members)
    project.settings |= {"source": "tars", "captions": {"several": "all"}, "vae": "none"}
    text = [{"name": "lm", "model": language_model, "style": "qwen-image"}]
    assert assert_foretells(project, text=text)["further_captions"] == 4


@pytest.mark.slow
def test_long_rows_of_text_are_refused_only_if_they_do_not_fit(project, language_model, free):  # noqa: F811
    with_pairs(project).settings["text"] = [{"name": "lm", "model": language_model}]
    needed = plan(project)["bytes"]
    free(needed // 3)
    with pytest.raises(la.StoreError, match="would write about"):
        project.run()
    free(needed)
    assert project.run()[2] == 10


def test_a_run_with_ample_room_makes_only_a_brief_estimate(project):
    with spy(SizeEstimate, "__init__") as estimate:
        with_pairs(project).run()
    assert estimate.call_count == 1


@pytest.mark.slow
def test_the_tokens_of_control_images_are_counted_and_timed(project):
    save_language_model(project.folder / "vl", "qwen2_5_vl")
    save_processor(project.folder / "vl")
    text = {"name": "vl", "model": "vl", "style": "qwen-image-edit", "image_positions": "grid"}
    with_pairs(project).settings["text"] = [text]
    del project.settings["controls"][0]
    assert timed(project)["seconds"] > 0
    assert_foretells(project)


def test_captions_are_timed_without_decoding_their_clips(project, language_model):
    with_videos(project).run()
    project.settings["text"] = [{"name": "lm", "model": language_model}]
    with spy(FrameCutter, "cut") as cut:
        assert timed(project)["timing"]["samples_timed"] >= 5
    assert cut.call_count < 9  # One clip has nine frames.

    project.run()
    write_files(project.folder, {"videos/still.txt": b"a picture"})
    assert "Encoded 1 caption for" in la.run(project.recipe_file(), progress=False).summary


@pytest.mark.slow
def test_a_timed_pass_takes_few_clips_and_counts_them_by_their_frames(project, clock):  # noqa: F811
    with_videos(project, clips="sliding", stride=1).settings["batch_size"] = 1
    clock.cost = lambda clip: clip.shape[1]
    seconds, keys, taken = foretell_and_run(project, clock)
    assert len(keys) < len(project.open()) / 2
    assert seconds == pytest.approx(taken, rel=0.1)
