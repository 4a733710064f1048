"""A recipe for video gives what Wan's pipelines feed their transformer, from files to a batch."""

import io
from types import SimpleNamespace

import av
import cv2
import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from latent_assets import LatentDataset
from latent_assets.errors import ModelError, RecipeError
from latent_assets.media import INPUT
from latent_assets.models.device import CudaDevice, Device
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets_tests import reference
from latent_assets_tests.datasets import Project, jpeg, write_files
from latent_assets_tests.language_models import save_language_model
from latent_assets_tests.models.video_vaes import (
    moments_by_diffusers,
    noise_clips,
    save_video_vae,
    signed,
)

VIDEO = {"size": 32, "frames": [1, 5, 9]}


def video_file(frames):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate=16, width=64, height=16)
        for pixels in noise_clips(frames, 16, 64, count=1)[0]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path, tmp_path / "vae")
    made.files = {"long.mkv": video_file(10), "short.mkv": video_file(6), "still.jpg": jpeg(0)}
    write_files(tmp_path / "videos", made.files)
    made.settings |= {"source": "videos", "image": None, "video": VIDEO}
    return made


def clips_of(project, **changes):
    """Return by its key each clip that the models are given."""
    loader = project.prepared(**changes).loader
    clips = {name: loader.load(data).arrays[INPUT] for name, data in project.files.items()}
    return {name.replace(".mkv", ".mkv#0"): clip for name, clip in clips.items()}


@pytest.mark.parametrize(("name", "step"), [("Wan 2.1", 8), ("Wan 2.2 5B", 16)])
def test_an_item_is_what_the_image_to_video_pipeline_takes(project, name, step):
    vae, video = save_video_vae(project.folder / "vae", name), VIDEO | {"step": 16, "flip": True}
    assert project.run(video=video) == (3, 0)
    before = project.open().column("moments").fingerprint
    project.run(video=video | {"first_frame": True})
    assert project.open().column("moments").fingerprint == before
    pipeline = SimpleNamespace(
        vae=vae,
        vae_scale_factor_temporal=4,
        vae_scale_factor_spatial=step,
        config=SimpleNamespace(expand_timesteps=step == 16),
    )
    clips, dataset = (
        clips_of(project, video=video),
        LatentDataset(project.store, latents="mean", flip=False),
    )
    assert sorted(map(len, clips.values())) == [1, 5, 9]
    for item in map(dataset.__getitem__, range(3)):
        clip = clips[item["key"]]
        frames, height, width, _ = clip.shape
        image = signed([clip])[:, :, 0]
        expected = diffusers.WanImageToVideoPipeline.prepare_latents(
            pipeline, image, 1, 16, height, width, frames, torch.float32, torch.device("cpu")
        )[1]
        torch.testing.assert_close(item["first_frame"], expected[0], atol=1e-4, rtol=1e-4)
        mirrored = project.by_key("moments_flip")[item["key"]]
        assert (
            reference.worst_error([mirrored], moments_by_diffusers(vae, [clip[:, :, ::-1]])) < 1e-4
        )
        first = project.by_key("first_frame_flip")[item["key"]]
        np.testing.assert_allclose(first[:, 0], mirrored[:, 0], atol=1e-4)


def save_image_encoder(folder):
    """Save a narrow CLIP with the 257 tokens of Wan's, and return what the pipeline holds of it."""
    torch.manual_seed(0)
    config = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        patch_size=14,
    )
    encoder = transformers.CLIPVisionModelWithProjection(config).eval().requires_grad_(False)
    processor = transformers.CLIPImageProcessor(
        size={"height": 224, "width": 224}, do_center_crop=False
    )
    encoder.save_pretrained(folder / "image_encoder")
    processor.save_pretrained(folder / "image_processor")
    return SimpleNamespace(image_encoder=encoder, image_processor=processor)


def test_wans_clip_sees_each_first_frame_as_in_the_pipeline(project):
    pipeline = save_image_encoder(project.folder / "i2v")
    project.settings |= {"vae": "none", "features": [{"name": "wan-clip", "weights": "./i2v"}]}
    assert project.run() == (0, 3)
    stored = project.by_key("features/wan-clip")
    for key, clip in clips_of(project).items():
        image = Image.fromarray(clip[0])
        expected = diffusers.WanImageToVideoPipeline.encode_image(pipeline, image, "cpu")
        assert stored[key].shape == (257, 16)
        assert reference.worst_error([stored[key]], expected) < 1e-5
    assert project.open().token_grid("features/wan-clip", 0) == (16, 16)


def test_wans_original_clip_resizes_without_antialiasing(project):
    pipeline = save_image_encoder(project.folder / "i2v")
    feature = {"name": "wan-clip-original", "weights": "./i2v"}
    project.settings |= {"vae": "none", "features": [feature]}
    project.run()
    stored, processor = project.by_key("features/wan-clip-original"), pipeline.image_processor
    for key, clip in clips_of(project).items():
        resized = cv2.resize(np.float32(clip[0] / 255), (224, 224), interpolation=cv2.INTER_CUBIC)
        fed = torch.tensor((resized - processor.image_mean) / processor.image_std).float()
        states = pipeline.image_encoder(fed.permute(2, 0, 1)[None], output_hidden_states=True)
        assert reference.worst_error([stored[key]], states.hidden_states[-2].detach()) < 1e-4


def test_a_pipeline_without_an_image_encoder_is_refused(project):
    save_video_vae(project.folder / "vae")
    with pytest.raises(ModelError, match=r"has no image_encoder/config\.json"):
        project.prepared(features=[{"name": "wan-clip", "weights": "./vae"}])


@pytest.mark.parametrize(
    ("video", "message"),
    [
        ({"step": 8}, r"video\.step is 8, but this VAE needs a multiple of 32"),
        ({"crop": "musubi"}, r"video\.step is 16, but this VAE needs a multiple of 32"),
        ({"size": 100}, r"video\.size is 100, .* multiples of 64 \(video\.step\)\. Use 64 or 128"),
    ],
)
def test_buckets_that_do_not_suit_the_vae_are_refused(project, video, message):
    save_video_vae(project.folder / "vae", "LTX-Video")
    with pytest.raises(RecipeError, match=message):
        project.prepared(video={"size": 64, "frames": 9} | video)


def test_the_preset_takes_both_models_from_one_pipeline(project):
    save_video_vae(project.folder / "pipeline/vae")
    save_language_model(project.folder / "pipeline", "umt5")
    write_files(project.folder / "videos", {"long.txt": b"a pan"})
    project.settings |= {"preset": "wan", "preset_model": "./pipeline", "vae": None, "video": None}
    wide = project.prepared().loader.load(Image.new("RGB", (1920, 1080)))
    assert wide.arrays[INPUT].shape == (1, 480, 848, 3)
    assert project.run(video={"size": 32, "frames": [1, 5]})[0] == 3
    assert list(project.open().columns) == ["moments", "text/umt5"]


FACTORY = """\
import torch
from torch.nn import functional as F

class Net(torch.nn.Module):
    def forward(self, x):
        z = F.avg_pool3d(torch.cat([x[:, :, :1]] * 3 + [x], dim=2), (4, 8, 8))
        return {returns}

    def decode(self, z):
        return F.interpolate(z, scale_factor=(4, 8, 8))[:, :, 3:]
"""


def with_factory(project, returns="z"):
    (project.folder / "my_video_vae.py").write_text(FACTORY.format(returns=returns))
    project.settings["vae"] = {"factory": "my_video_vae:Net"}


def test_a_factory_takes_clips(project):
    with_factory(project)
    assert project.run(strict=True, captions=False) == (3, 0)
    conventions = project.open().column("moments").conventions
    assert (conventions["temporal_downsampling"], conventions["downsampling"]) == (4, 8)
    clip, stored = clips_of(project)["long.mkv#0"], project.by_key()["long.mkv#0"]
    assert stored.shape == (6, 3, clip.shape[1] // 8, clip.shape[2] // 8)
    np.testing.assert_allclose(
        stored[:3, 2, 0, 0], clip[5:, :8, :8].mean((0, 1, 2)) / 127.5 - 1, atol=1e-5
    )
    decoder = project.prepared().producers[0].model.load_decoder()
    assert decoder(stored[:3]).shape == (3, *clip.shape[:3])


@pytest.mark.parametrize(
    ("returns", "frames", "message"),
    [
        ("z", [5, 8], r"video\.frames has 8, .* Use 5 or 9"),
        ("z", [6], "ignores the last frame of a clip of 6"),
        ("x[:, :, ::2, ::8, ::8] + x.mean((2, 3, 4), True)", [8], "turns 8 frames into 4"),
        ("z[:, :, 0]", [5], r"for clips .* must return latents \(B, C, f, h, w\)"),
        ("z[:, 0].long()", [5], r"must return latents \(B, C, f, h, w\)"),
    ],
)
def test_a_factory_that_does_not_suit_the_clips_is_refused(project, returns, frames, message):
    with_factory(project, returns)
    with pytest.raises((RecipeError, ModelError), match=message):
        project.prepared(video=VIDEO | {"frames": frames}, strict=True, captions=False)


@pytest.mark.parametrize(("size", "batch", "ahead"), [(128, 2, 8), (640, 1, 2)])
def test_a_gpu_is_not_sent_many_long_clips_at_once(project, monkeypatch, size, batch, ahead):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * 10**9, 0))
    monkeypatch.setattr(Device, "batch_size", CudaDevice.batch_size)
    monkeypatch.setattr(Device, "batches_ahead", CudaDevice.batches_ahead)
    prepared = project.prepared(
        video={"size": size, "frames": 81}, vae={"model": "builtin:tiny"}, batch_size=None
    )
    models = ModelPool(prepared.recipe)
    models.load(dict.fromkeys(prepared.producers, 100))
    assert (models.batch_size, models.batches_ahead) == (batch, ahead)
