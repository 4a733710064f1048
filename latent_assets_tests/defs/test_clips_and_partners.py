"""The UI shows clips, controls, masks, repeats and further captions."""

import os

import pytest
from PIL import Image

from latent_assets.defs import freshness
from latent_assets.media import loading
from latent_assets_tests.datasets import encoded, spy, write_files
from latent_assets_tests.defs.daemon import Daemon
from latent_assets_tests.defs.materializing import materialize, materialized
from latent_assets_tests.defs.test_checks import failed, picture_in
from latent_assets_tests.defs.test_summary import rows
from latent_assets_tests.fine_tuning import PAIR_SIDES, with_pairs, with_videos

T5 = [{"name": "t5", "model": "google-t5/t5-small", "max_length": 8, "text_mask": True}]


def descriptions(definitions):
    return {spec.key.path[-1]: spec.description for spec in definitions.resolve_all_asset_specs()}


def test_clips_have_their_counts_their_strips_and_their_check(define, project):
    with_videos(project, first_frame=True).settings["shard_size"] = 5
    definitions = define(min_psnr=99)
    result = materialize(definitions, last="00000")
    shown = materialized(result)
    assert list(failed(result)) == ["reconstruction_psnr"]
    assert "The worst is long.mp4#0" in failed(result)["reconstruction_psnr"][0]
    moments, summary = shown["vae_moments", "00000"], shown["channel_stats", None]
    assert picture_in(moments["preview"]).width == 4 + 4 * 116
    assert "1. `long.mp4#0`: (1 of 2 captions) colour bars" in moments["preview"]
    assert moments["encoded"] == 5
    for values in (shown["raw_shards", "00000"], summary):
        assert (values["clips"], values["files"], values["frames"]) == (5, 3, 33)
        assert rows(values["clips_by_length"]) == [
            [1, "64x64", 1],
            [5, "48x80", 1],
            [9, "80x48", 3],
        ]
    assert "has 5 clips from 3 files" in summary["dataset"]
    assert 'batch["first_frame"]' in summary["how_to_read"]
    assert "first_frame_chart" in summary
    assert (
        "Each video gives consecutive clips at 8 fps. A clip has 5 or 9 frames"
        in descriptions(definitions)["vae_moments"]
    )


@pytest.mark.slow
def test_controls_and_masks_have_assets_that_follow_their_files(project, daemon):
    with_pairs(project).settings |= {"text": T5, "shard_size": 2}
    daemon = Daemon(project, daemon.instance)
    assert daemon.update().success
    controls, masks = daemon.shown("control_moments"), daemon.shown("loss_masks")
    # The input stands above each control with its reconstruction, or above the mask's two rows.
    assert picture_in(controls["preview"]).height == 18 + 5 * 134
    assert picture_in(masks["preview"]).height == 18 + 3 * 134
    assert (controls["encoded"], daemon.shown("text_embeddings")["encoded"]) == (2, 7)
    assert rows(daemon.shown("raw_shards")["captions"]) == [
        ["3_cat/2.png", "a cat", 3],
        ["3_cat/3.png", "a cat", 4],
    ]
    summary = daemon.shown("channel_stats")
    assert (summary["samples_per_epoch"], summary["further_captions"]) == (12, 6)
    assert summary.keys() >= {"control_images", "loss_masks", "controls/negative_chart"}
    for entry in ('["mask"]', '["controls"]["reference"]', '["text_mask"]["t5"]'):
        assert f"batch{entry}" in summary["how_to_read"]
    said = descriptions(daemon.definitions)
    assert "resized to the area of 128 x 128 px, without being cut" in said["control_moments"]
    assert daemon.check("loss_masks", "values_finite").passed

    daemon.catch_up()
    assert daemon.catch_up() == []
    write_files(
        project.folder, {"masks/3_cat/1.png": encoded(Image.new("L", PAIR_SIDES[1]), "PNG")}
    )
    daemon.catch_up()
    assert [daemon.statuses(a) for a in ("loss_masks", "control_moments")] == ["-M", "MM"]
    assert "(first: 3_cat/1.png)" in daemon.check("channel_stats", "up_to_date").description
    assert daemon.update().success
    assert daemon.shown("control_moments")["encoded"] == 0
    assert daemon.check("channel_stats", "up_to_date").passed


def test_a_look_that_is_out_of_time_hashes_no_further_video(project, daemon, monkeypatch):
    with_videos(project).settings["shard_size"] = 5
    project.run()
    for file in (project.folder / "videos").iterdir():
        os.utime(file, (0, 0))
    monkeypatch.setattr(freshness, "SECONDS_FOR_HASHING", -1)
    with spy(loading, "digest_stream") as hashing:
        daemon.catch_up()
    assert hashing.call_count == 1
    assert "the files look changed" in daemon.check("channel_stats", "up_to_date").description
