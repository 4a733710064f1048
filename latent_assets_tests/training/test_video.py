"""A folder of videos and images goes through Wan's VAE, and becomes batches of one shape."""

from collections import Counter
from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline
from torch.utils.data import ConcatDataset, DataLoader

from latent_assets import LatentDataset, LatentLoader, ResumableSampler, mix
from latent_assets.store import verify_store
from latent_assets_tests.datasets import Project, encoded, picture, write_files
from latent_assets_tests.models.video_vaes import save_video_vae
from latent_assets_tests.videos import mp4

VIDEO = {"size": 32, "frames": [1, 5, 9], "fps": 10, "step": 16, "flip": True}
# Each file has its bucket's latent size, and the start and the length of each of its clips.
CLIPS = {
    "long.mp4": ((4, 4), [(0, 9), (9, 9), (18, 9)]),
    "other.mp4": ((4, 4), [(0, 9), (9, 9)]),
    "short.mp4": ((4, 4), [(0, 5)]),
    "wide.mp4": ((2, 8), [(0, 9)]),
    "a.png": ((4, 4), [(0, 1)]),
    "b.png": ((4, 4), [(0, 1)]),
    "c.png": ((4, 4), [(0, 1)]),
}


def still(number):
    return picture(number).resize((32, 32))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    vae, project = save_video_vae(folder / "wan"), Project(folder, folder / "wan")
    lengths = {"long.mp4": 3, "other.mp4": 2, "short.mp4": 0.6}
    files = {name: mp4(seconds, size="32x32", rate=10) for name, seconds in lengths.items()}
    files["wide.mp4"] = mp4(1, size="64x16", rate=10)
    files |= {f"{name}.png": encoded(still(n), "PNG") for n, name in enumerate("abc")}
    write_files(folder / "videos", files)
    project.run(source="videos", store="images.zarr", exclude="*.mp4")
    video = VIDEO | {"clips": "consecutive", "first_frame": True}
    project.run(source="videos", image=None, video=video, precision="float32")
    return SimpleNamespace(project=project, store=project.open(), vae=vae)


def shapes_of(batches):
    """Count the batches by their size, and by their latents' frames, height and width."""
    return Counter((len(batch["key"]), *batch["latents"].shape[2:]) for batch in batches)


def test_the_store_names_each_clip_and_joins_those_of_one_shape(made):
    store = made.store
    expected = [(file, *clip) for file, (_, clips) in CLIPS.items() for clip in clips]
    assert sorted(map(store.clip, range(len(store)))) == sorted(expected)
    by_shape = store.rows_by_shape("moments")
    assert {shape: len(rows) for shape, rows in by_shape.items()} == {
        (32, 3, 4, 4): 5,
        (32, 1, 4, 4): 3,
        (32, 2, 4, 4): 1,
        (32, 3, 2, 8): 1,
    }
    arrays = store.as_zarr(shape=(32, 3, 4, 4))
    for column in store.columns:
        np.testing.assert_array_equal(arrays[column][:], store.read(column, by_shape[32, 3, 4, 4]))
    padded = store.to_xarray(["moments"], pad=True)
    assert padded["moments"].dims == ("sample", "channel", "frame", "height", "width")
    assert padded["unpadded_frame"].sel(key="short.mp4#0") == 2
    assert store.stats("first_frame").mean.shape == (16,)
    assert verify_store(store.path, repair=False) == []


def test_a_batch_has_one_bucket_and_one_length(made):
    dataset = LatentDataset(made.store)
    expected = Counter([(4, 3, 4, 4), (1, 3, 4, 4), (3, 1, 4, 4), (1, 2, 4, 4), (1, 3, 2, 8)])
    mixture = mix([dataset[:5], LatentDataset(made.store)[5:]])
    assert shapes_of(LatentLoader(dataset, 4, num_workers=1)) == expected
    assert shapes_of(LatentLoader(mixture, 4)) == expected
    sampler = ResumableSampler(dataset, 4, tail="keep")
    assert shapes_of(DataLoader(dataset, batch_sampler=sampler)) == expected
    with pytest.raises(ValueError, match=r"clips of several lengths, with \[1, 2\] latent frames"):
        next(iter(DataLoader(dataset.select(keys=["a.png", "short.mp4#0"]), 2)))


@pytest.mark.parametrize("normalize", ["model", "channel", "none"])
def test_each_channel_of_a_clip_is_scaled(made, normalize):
    config, stats = made.vae.config, made.store.stats("latents")
    choices = {
        "model": (config.latents_mean, config.latents_std),
        "channel": (stats.mean, stats.std),
    }
    shift, std = (np.reshape(each, (-1, 1, 1, 1)) for each in choices.get(normalize, (0, 1)))
    row = made.store.index("long.mp4#9")
    mean, log_variance = np.split(made.store.read("moments", [row])[0], 2)
    dataset = LatentDataset(made.store, normalize, latents="mean", flip=False)
    np.testing.assert_allclose(dataset[row]["latents"], (mean - shift) / std, atol=1e-5)
    np.testing.assert_allclose(
        dataset.denormalize(dataset[row]["latents"][None])[0], mean, atol=1e-5
    )

    def noise_in(latents):
        return (latents.numpy() * std + shift - mean) / np.exp(log_variance / 2)

    loader = LatentLoader(LatentDataset(made.store, normalize, flip=False)[row : row + 1])
    noise = noise_in(torch.cat([batch["latents"] for _ in range(30) for batch in loader]))
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.025)
    moments = torch.from_numpy(made.store.read("moments", [row]))
    expected = torch.randn(1, *mean.shape, generator=torch.Generator())
    np.testing.assert_allclose(
        noise_in(dataset.sample(moments, torch.Generator())), expected, atol=1e-4
    )


@pytest.mark.parametrize("config", ["Wan 2.1", "Wan 2.2 5B"])
def test_the_first_frame_is_what_the_pipeline_of_wan_feeds(tmp_path, config):
    vae, project = save_video_vae(tmp_path / "wan", config), Project(tmp_path, tmp_path / "wan")
    # The video is lossless and grey, so its decoded first frame is known exactly.
    frames = np.random.default_rng(0).integers(256, size=(5, 32, 32), dtype=np.uint8)
    write_grey_video(tmp_path / "videos/a.mkv", frames)
    video = {"size": 32, "frames": 5, "fps": 10, "flip": True, "first_frame": True}
    project.run(source="videos", image=None, video=video, precision="float32")

    is_alone = config == "Wan 2.2 5B"
    pipeline = WanImageToVideoPipeline(None, None, vae, None, expand_timesteps=is_alone)
    loader, flips = LatentLoader(LatentDataset(project.store)), set()
    for batch in (batch for _ in range(5) for batch in loader):
        flips.add(batch["flipped"].item())
        image = torch.from_numpy(frames[0]).expand(1, 3, 32, 32) / 127.5 - 1
        image = image.flip(-1) if batch["flipped"].item() else image
        _, expected, *_ = pipeline.prepare_latents(image, 1, 16, 32, 32, 5, torch.float32, "cpu")
        assert expected.shape[1:3] == ((16, 1) if is_alone else (20, 2))
        torch.testing.assert_close(batch["first_frame"], expected, atol=1e-4, rtol=0)
    assert flips == {False, True}


def write_grey_video(path, frames):
    path.parent.mkdir()
    with av.open(path, "w") as file:
        stream = file.add_stream("ffv1", 10, width=32, height=32, pix_fmt="bgr0")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.dstack([frame] * 3), "rgb24")))
        file.mux(stream.encode())


def test_features_of_first_frames_have_grids_and_come_with_the_clips(made):
    video, features = VIDEO | {"flip": False}, ["dinov2-vit-s"]
    made.project.run(source="videos", store="dino.zarr", image=None, video=video, features=features)
    dataset, name = LatentDataset(made.project.folder / "dino.zarr"), "features/dinov2-vit-s"
    grids = [
        dataset.store.token_grid(name, dataset.store.index(k)) for k in ("a.png", "wide.mp4#0")
    ]
    assert grids == [(2, 2), (1, 4)]
    batches = list(LatentLoader(dataset, 4))
    assert [batch["features"]["dinov2-vit-s"].shape[1:] for batch in batches] == [(4, 384)] * 4
    assert len(LatentLoader(LatentDataset(dataset.store, columns=name), 8)) == 2


def test_clips_of_other_lengths_and_rates_can_be_mixed(made):
    video = {"size": 32, "frames": 5, "fps": 5, "step": 16}
    made.project.run(
        source="videos", store="slow.zarr", image=None, video=video, exclude=["*.png", "short.mp4"]
    )
    slow = LatentDataset(made.project.folder / "slow.zarr", "channel")
    short = LatentDataset(made.store, "channel", columns="moments").select(keys="short.mp4#0")
    assert shapes_of(LatentLoader(mix([slow, short]), 4)) == {(3, 2, 4, 4): 1, (1, 2, 2, 8): 1}


def test_a_split_keeps_the_clips_of_a_video_together(made):
    dataset, held_out = LatentDataset(made.store), set()
    for seed in range(12):
        rest, held = ({key.split("#")[0] for key in s.keys} for s in dataset.split(0.5, seed=seed))
        assert not rest & held
        held_out |= held
    assert held_out == set(CLIPS)


def test_short_clips_can_have_larger_batches_and_resume_exactly(made):
    dataset, options = LatentDataset(made.store), {"batch_size_by_frames": {1: 3, 9: 2}}
    expected = [(2, 3, 4, 4), (2, 3, 4, 4), (3, 1, 4, 4), (1, 2, 4, 4), (1, 3, 4, 4), (1, 3, 2, 8)]
    whole = list(LatentLoader(dataset, **options))
    assert shapes_of(whole) == Counter(expected)
    joined = ConcatDataset([dataset[:4], dataset[4:]])
    assert shapes_of(LatentLoader(joined, drop_last=True, **options)) == Counter(expected[:4])

    first = LatentLoader(dataset, **options)
    list(islice(first, 2))
    for rank in (0, 1):
        resumed = LatentLoader(dataset, rank=rank, world_size=2, **options)
        resumed.load_state_dict(first.state_dict())
        for ours, theirs in zip(resumed, whole[2 + rank :: 2], strict=True):
            assert torch.equal(ours["latents"], theirs["latents"])
    with pytest.raises(ValueError, match="state is for batch_size_by_frames"):
        LatentLoader(dataset).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("store", "sizes", "message"),
    [
        ("store.zarr", {3: 2}, r"has the length 3, but the recipe's clips have \[1, 5, 9\] frames"),
        ("store.zarr", {9: 0}, "takes a dictionary"),
        ("store.zarr", [4, 2], "takes a dictionary"),
        ("images.zarr", {1: 4}, "finds no video clips"),
    ],
)
def test_batch_sizes_that_would_have_no_effect_are_refused(made, store, sizes, message):
    with pytest.raises(ValueError, match=message):
        LatentLoader(LatentDataset(made.project.folder / store), batch_size_by_frames=sizes)


def test_clips_are_not_mixed_with_latents_that_have_no_frames(made):
    with pytest.raises(ValueError, match="Encode the images with the section `video` too"):
        mix([LatentDataset(made.project.folder / "images.zarr"), LatentDataset(made.store)])
