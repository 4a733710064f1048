"""`Codec` against the rows of a video store and of the trainers' crops."""

import numpy as np
import pytest
import torch
from PIL import Image

from latent_assets import Codec, LatentDataset
from latent_assets.errors import UnreadableError
from latent_assets_tests.datasets import Project
from latent_assets_tests.fine_tuning import with_pairs, with_videos
from latent_assets_tests.models.video_vaes import save_video_vae
from latent_assets_tests.test_codec import assert_shows
from latent_assets_tests.videos import decoded_by_ffmpeg, made, pattern

LOSSLESS = f"{pattern('160x96', rate=8, seconds=1.5)} -c:v ffv1 -pix_fmt bgr0 a.mkv"


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    project = with_videos(Project(tmp_path_factory.mktemp("clips"), None), flip=True)
    project.vae = save_video_vae(project.folder / "wan")
    (project.folder / "videos/lossless.mkv").write_bytes(made(LOSSLESS))
    project.run(vae={"model": "wan"})
    return project


def test_a_file_or_a_clips_key_gives_its_row(clips):
    codec, folder = Codec(clips.store), clips.folder / "videos"
    assert "5 or 9 frames at 8 fps" in repr(codec)
    rows = clips.by_key()
    for key, row in rows.items():
        np.testing.assert_allclose(codec.encode([folder / key])[0], row, atol=1e-4)
    found = codec.encode([folder / "long.mp4", (folder / "long.mp4").read_bytes()], mirrored=True)
    np.testing.assert_allclose(found, [clips.by_key("moments_flip")["long.mp4#0"]] * 2, atol=1e-4)
    with Image.open(folder / "still.png") as image:
        np.testing.assert_allclose(codec.encode([image])[0], rows["still.png"], atol=1e-4)


def test_frames_give_the_row_of_a_video_that_has_them(clips, caplog):
    _, frames = decoded_by_ffmpeg(made(LOSSLESS))
    found = Codec(clips.store).encode([frames[:9], list(map(Image.fromarray, frames))])
    np.testing.assert_allclose(found, [clips.by_key()["lossless.mkv#0"]] * 2, atol=1e-4)
    assert caplog.messages[-1].startswith(
        "sample 1 has 12 frames, but the store's clips have 5 or 9"
    )


def test_what_is_no_clip_is_refused(clips):
    codec, folder, frame = Codec(clips.store), clips.folder / "videos", Image.new("RGB", (33, 33))
    for samples, error, message in [
        ([folder / "short.mp4"], UnreadableError, "short.mp4 cannot be encoded: too short"),
        ([folder / "long.mp4#4"], UnreadableError, "start at 0, 9, 18"),
        ([[frame] * 3], UnreadableError, "fills 3 of the 5 frames"),
        ([[frame, frame.resize((9, 8))]], ValueError, "have the sizes 33x33, 9x8"),
        ([[frame] * 5, [frame] * 9], ValueError, r"as \(frames, height, width, channels\)"),
        ([np.zeros((5, 8, 8, 3))], TypeError, "is not a clip"),
        ([np.zeros((5, 0, 8, 3), np.uint8)], TypeError, "is not a clip"),
        ([[]], TypeError, "is not a clip"),
    ]:
        with pytest.raises(error, match=message):
            codec.encode(samples)


def test_each_clip_decodes_to_its_frames(clips):
    dataset = LatentDataset(clips.store, latents="mean", flip=False)
    latents = torch.stack([dataset[key]["latents"] for key in ("long.mp4#0", "long.mp4#9")])
    means = np.split(clips.by_key()["long.mp4#9"], 2)[0]
    first, second = Codec(clips.store).decode(latents)
    assert len(first) == 9
    assert_shows(second, clips.vae.decode(torch.tensor(means)[None]).sample[0].transpose(0, 1))


@pytest.mark.parametrize(
    "image",
    [
        {"crop": "kohya", "step": 16, "min_side": 32},
        {"crop": "musubi", "decode": "plain"},
        {"crop": "whole", "step": 16},
    ],
    ids=lambda image: image["crop"],
)
def test_a_target_gives_its_row_without_its_partners(project, image):
    with_pairs(project).run(image={"size": 64, **image}, controls=["negatives"])
    codec = Codec(project.store)
    for key, row in project.by_key().items():
        found = codec.encode([project.folder / "targets" / key])[0]
        np.testing.assert_allclose(found, row, atol=1e-4)
