"""Previews show video clips as strips, and controls and masks beside their targets."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

import latent_assets as la
from latent_assets.media.video.pixels import FrameCutter
from latent_assets.models.decoder import Decoder
from latent_assets.previews import preview_store
from latent_assets_tests.cli.calling import invoke
from latent_assets_tests.datasets import encoded, picture, spy, write_files
from latent_assets_tests.fine_tuning import PAIR_SIDES, with_pairs, with_videos
from latent_assets_tests.models.video_vaes import save_video_vae, signed
from latent_assets_tests.videos import expected_clip, levels_apart, mp4


def test_a_clips_psnr_is_that_of_diffusers_round_trip(project):
    vae = save_video_vae(project.folder / "wan")
    with_videos(project).run(vae={"model": "wan"})
    _, (long, still, upright) = preview_store(project.open(), 6)
    assert (long.key, still.key, upright.key) == ("long.mp4#0", "still.png", "upright.mp4#0")
    clip = expected_clip((project.folder / "videos/long.mp4").read_bytes(), 0, (9, 48, 80), fps=8)
    with torch.no_grad():
        error = (vae(signed([clip])).sample.clamp(-1, 1) - signed([clip])) / 2
    assert long.psnr == pytest.approx(-10 * math.log10(error.square().mean()), abs=0.02)
    assert (list(long.strip), long.whole_frames) == ([0, 3, 5, 8], {})
    assert levels_apart(long.strip[5].original, clip[5]) <= 2
    assert long.caption_line == "(1 of 2 captions) colour bars"


@pytest.mark.slow
def test_only_the_start_and_the_middle_of_a_large_clip_are_decoded(project):
    write_files(project.folder / "large", {"a.mp4": mp4(2, size="384x128", rate=13)})
    with_videos(project, size=224, step=32, frames=[13], fps=13).run(source="large")
    assert len(project.open()) == 2
    with spy(Decoder, "__call__") as decode, spy(FrameCutter, "cut") as cut:
        image, (example,) = preview_store(project.open(), 6)
    assert decode.call_args.args[1].shape == (4, 9, 128 // 8, 256 // 8)
    assert cut.call_count == 13
    assert list(example.whole_frames) == [0, 4, 8, 12]
    clip = expected_clip(mp4(2, size="384x128", rate=13), 0, (13, 128, 384), fps=13)
    assert levels_apart(example.strip[8].original, clip[8, :, 64:320]) <= 2
    # The window's reconstruction is that part of the whole frame's, except near the cut edges.
    means = project.open().read("moments", [0])[:, :4]
    whole = np.array(la.Codec(project.store).decode(means, "none")[0][8])[:, 64:320]
    assert np.abs(example.strip[8].reconstruction - whole.astype(int))[:, 32:-32].mean() < 8
    assert image.width < 1000


def test_a_changed_video_is_shown_without_its_input(project, caplog):
    with_videos(project).run()
    write_files(project.folder / "videos", {"long.mp4": mp4(3)})
    report = la.preview(project.store)
    assert [key for key, psnr in report.psnr.items() if psnr is None] == ["long.mp4#0"]
    assert "long.mp4 has changed since it was encoded" in caplog.text
    assert (
        "Strip 3: upright.mp4#0 ("
        in invoke("preview", project.store, "--out", project.folder / "p.png").stdout
    )


def test_controls_and_masks_stand_below_their_targets(project):
    with_pairs(project).run(image={"size": 192})
    image, examples = preview_store(project.open(), 4)
    rows = [np.array(image)[36 + 214 * n :][:192, 4:196].astype(int) for n in range(8)]
    target, _, negative, decoded_negative, _, _, mask, masked = rows
    assert np.abs(target + negative - 255).max() <= 2
    assert 0 < np.abs(decoded_negative - negative).mean() < 10
    assert (mask[:, :90].min(), mask[:, 102:].max()) == (255, 0)
    np.testing.assert_array_equal(masked[:, :90], target[:, :90])
    assert not masked[:, 102:].any()
    assert examples[0].controls["controls/reference"].reconstruction.shape == (64, 256, 3)
    assert [len(example.captions) for example in examples] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_changed_control_leaves_out_the_samples_inputs(project, caplog):
    with_pairs(project).run()
    write_files(
        project.folder, {"negatives/3_cat/1.png": encoded(picture(7).resize(PAIR_SIDES[1]))}
    )
    assert [psnr is None for psnr in la.preview(project.store).psnr.values()] == [0, 1, 0, 0]
    assert "3_cat/1.png, or one of its partners, has changed" in caplog.text


def test_a_store_is_shown_although_its_folder_of_masks_has_gone(project, caplog):
    with_pairs(project).run(controls=None)
    (project.folder / "masks").rename(project.folder / "elsewhere")
    _, (example,) = preview_store(project.open(), 1)
    assert example.original is None
    assert example.mask.shape[:2] == example.reconstruction.shape[:2]
    assert "No inputs are shown: the mask is to be in" in caplog.text


@pytest.mark.slow
def test_partners_that_a_table_names_are_shown(project):
    lines = [f"3_cat/{n}.png,a cat,../negatives/3_cat/{n}.png" for n in range(len(PAIR_SIDES))]
    with_pairs(project)
    for caption in (project.folder / "targets").rglob("*.txt"):
        caption.unlink()
    (project.folder / "targets/pairs.csv").write_text("\n".join(["image,caption,before", *lines]))
    project.run(captions={"table": "targets/pairs.csv"}, controls=[{"column": "before"}])
    _, examples = preview_store(project.open(), 2)
    assert [example.controls["controls/control"].psnr > 15 for example in examples] == [True, True]


@pytest.mark.slow
def test_a_mask_is_shown_without_a_vae(project):
    Image.new("RGBA", (40, 40), (9, 9, 9, 77)).save(project.source / "cat/0.png")
    text = [{"name": "t5", "model": "google-t5/t5-small", "max_length": 8, "text_mask": True}]
    project.run(vae="none", text=text, mask="alpha")
    _, examples = preview_store(project.open(), 6)
    assert {e.key: set(e.mask.flat) for e in examples}["cat/0.jpg"] == {255}
