"""A folder of videos and images goes through one recipe, and a rerun encodes only what changed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from latent_assets import LatentDataset, LatentLoader
from latent_assets.media import INPUT
from latent_assets_tests.datasets import (
    REPOSITORY,
    call,
    jpeg,
    tool,
    write_files,
    write_tar,
    write_zip,
)
from latent_assets_tests.models.video_vaes import moments_by_diffusers, save_video_vae
from latent_assets_tests.processes import started, wait_for
from latent_assets_tests.videos import (
    H264,
    SOUND,
    VP9,
    expected_clip,
    levels_apart,
    made,
    mp4,
    pattern,
    with_a_damaged_packet,
    with_matrix,
    with_noise,
)

VIDEO = {"size": 32, "step": 8, "frames": [1, 5, 9], "fps": 16}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    return folder, save_video_vae(folder)


@pytest.fixture
def project(project):
    """Give an empty source, and a recipe for video with the demo VAE."""
    shutil.rmtree(project.source)
    changes = {"image": None, "video": VIDEO, "vae": {"model": "builtin:tiny"}, "max_rejected": 0.5}
    project.settings |= changes | {"precision": "float32"}
    return project


def test_a_folder_of_awkward_files_gives_batches_of_one_shape(project, wan):
    interlaced = f"{pattern(rate=60)} -vf interlace -flags +ildct+ilme {H264} a.mp4"
    variable = f"{pattern(seconds=2)} -vf 'select=lt(mod(n*n\\,11)\\,4)' -fps_mode vfr {H264} a.mkv"
    full_range = f"{pattern()} -vf scale=out_range=pc {VP9} -pix_fmt yuv420p -color_range pc a.webm"
    videos = {
        "plain.mp4": (mp4(), {}),
        "take #2.MOV": (made(f"{pattern()} -c:v prores a.mov"), {}),
        "short.mp4": (mp4(0.4), {}),
        "turned.mp4": (with_matrix(mp4(), 0, 1, -1, 0), {}),
        "anamorphic.mp4": (mp4(1, "-vf setsar=3/2", size="64x64"), {"pixel_aspect": 1.5}),
        "interlaced.mp4": (made(interlaced), {"filters": "bwdif=send_frame"}),
        "variable.mkv": (made(variable), {}),
        "full range.webm": (made(full_range), {}),
    }
    bad = {
        "cut.mp4": (mp4()[:-99], "cut short"),
        "hdr.mp4": (mp4(1, "-color_trc smpte2084"), "HDR video"),
        "sound.mp4": (made(f"{SOUND} a.mp4"), "it has no picture track"),
        "list.mp4": (b"ffconcat version 1.0\nfile plain.mp4\n", "a playlist"),
    }
    files = {name: data for name, (data, _) in (videos | bad).items()} | {"still#0.jpg": jpeg(0)}
    captions = {f"{name.rpartition('.')[0]}.txt": f"this is {name}".encode() for name in files}
    write_files(project.source, files | captions)
    project.settings |= {"vae": {"model": str(wan[0])}, "video": VIDEO | {"flip": True}}

    assert project.run(num_workers=2) == (9, 0)
    store, loader = project.open(), project.prepared().loader
    assert sorted(store.keys) == sorted([*(f"{name}#0" for name in videos), "still#0.jpg"])
    assert store.rejects.keys() == bad.keys()
    assert all(store.rejects[name].startswith(reason) for name, (_, reason) in bad.items())
    moments, mirrored = project.by_key(), project.by_key("moments_flip")
    for name, (data, reference) in videos.items():
        clip, key = loader.load(data).arrays[INPUT], f"{name}#0"
        assert len(clip) == (5 if name == "short.mp4" else 9)
        assert levels_apart(clip, expected_clip(data, 0, clip.shape, **reference)) <= 2
        assert store.captions[store.index(key)] == f"this is {name}"
        expected = moments_by_diffusers(wan[1], [clip, clip[:, :, ::-1]])
        np.testing.assert_allclose([moments[key], mirrored[key]], expected, atol=1e-4)

    shapes = {}
    for batch in LatentLoader(LatentDataset(project.store), batch_size=2, drop_last=False):
        shapes |= dict.fromkeys(batch["key"], tuple(batch["latents"].shape[1:]))
    assert shapes.keys() == set(store.keys)
    assert shapes["plain.mp4#0"] == shapes["anamorphic.mp4#0"] == (16, 3, 3, 5)
    assert (shapes["turned.mp4#0"], shapes["short.mp4#0"]) == ((16, 3, 5, 3), (16, 2, 3, 5))
    assert shapes["still#0.jpg"][1] == 1
    assert project.run() == (0, 0)


def test_a_rerun_encodes_only_what_changed(project):
    files = {"a#1.mp4": mp4(2), "a#1.txt": b"bars", "b.mp4": mp4(0.4), "c.jpg": jpeg(0)}
    write_files(project.source, files)
    assert project.run() == (3, 0)
    first = project.by_key()
    write_files(project.source, {"a#1.txt": b"coloured bars"})
    assert project.run() == (0, 0)
    write_files(project.source, {"d.mp4": mp4(1)})
    assert project.run() == (1, 0)

    project.settings["video"] = VIDEO | {"clips": "consecutive"}
    assert project.run() == (2, 0)
    store, later = project.open(), project.by_key()
    assert store.keys == ["a#1.mp4#0", "a#1.mp4#9", "a#1.mp4#18", "b.mp4#0", "c.jpg", "d.mp4#0"]
    assert store.captions[:4] == ["coloured bars"] * 3 + [None]
    np.testing.assert_equal({key: later[key] for key in first}, first)

    (project.source / "a#1.mp4").rename(project.source / "e.mp4")
    assert project.run() == (0, 0)
    assert project.run(video=VIDEO | {"clips": "consecutive", "flip": True}) == (6, 0)
    write_files(project.source, {"e.mp4": mp4(1.5)})
    assert project.run() == (2, 0)
    assert project.run(video=VIDEO | {"fps": 8}) == (4, 0)


def test_a_video_that_was_too_short_is_taken_once_a_shorter_length_is_listed(project):
    write_files(project.source, {"long.mp4": mp4(), "short.mp4": mp4(0.4)})
    assert project.run(video=VIDEO | {"frames": [9]}) == (1, 0)
    assert project.open().rejects["short.mp4"].startswith("too short: it fills 7 of the 9 frames")
    assert project.run() == (1, 0)
    assert not project.open().rejects


def test_the_clips_before_damage_stay_until_the_file_is_mended(project):
    whole = mp4(2, "-g 12 -sc_threshold 0")
    write_files(project.source, {"a.mp4": with_a_damaged_packet(whole, 48, with_noise)})
    project.settings |= {"video": VIDEO | {"clips": "consecutive"}, "max_rejected": 1.0}
    assert project.run() == (2, 0)
    assert project.open().keys == ["a.mp4#0", "a.mp4#9"]
    assert project.open().rejects["a.mp4"].startswith("damaged: decoding fails near 1.")
    write_files(project.source, {"b.jpg": jpeg(0)})
    assert project.run() == (1, 0)
    assert list(project.open().rejects) == ["a.mp4"]
    write_files(project.source, {"a.mp4": whole})
    assert project.run() == (3, 0)
    assert not project.open().rejects


def test_videos_in_archives_give_the_rows_of_loose_ones(project):
    files = {"a.mp4": mp4(2), "a.txt": b"bars", "b.jpg": jpeg(0)}
    project.settings["video"] = VIDEO | {"clips": "spread", "count": 2}
    write_files(project.source, files)
    project.run()
    loose = project.by_key()
    shutil.rmtree(project.source)
    write_tar(project.source / "1.tar", files)
    write_tar(project.source / "2.tar.gz", files, "w:gz")
    write_zip(project.source / "3.zip", files)
    project.store = project.folder / "packed.zarr"
    project.run(store="packed.zarr")
    packed = project.by_key()
    assert len(packed) == 3 * len(loose) == 9
    for key, moments in packed.items():
        np.testing.assert_allclose(moments, loose[key.partition("/")[2]], atol=1e-5)


@pytest.mark.slow
def test_a_kill_and_a_rerun_lose_nothing(project):
    # What follows an MP4 file's boxes gives each copy a hash of its own.
    write_files(project.source, {f"{n}.mp4": mp4(8, "-g 12") + bytes([n]) for n in range(8)})
    project.settings |= {"video": VIDEO | {"clips": "sliding", "stride": 4}, "shard_size": 1}
    command = tool("latent-assets"), "run", project.recipe_file(num_workers=1)
    ledger = project.prepared(num_workers=1).ledger
    with started(*command, stderr=subprocess.DEVNULL) as run:
        wait_for(lambda: next(ledger.tables("00001").usable(), None), step=0.005)
        run.kill()
    assert run.returncode == -signal.SIGKILL

    encoded, _ = project.run()
    resumed, clips = project.by_key(), 8 * 30
    assert 0 < encoded <= clips - 30
    project.store = project.folder / "fresh.zarr"
    assert project.run(store="fresh.zarr") == (clips, 0)
    fresh = project.by_key()
    assert list(resumed) == list(fresh)
    np.testing.assert_allclose(list(resumed.values()), list(fresh.values()), atol=1e-5)


@pytest.mark.slow
def test_the_manual_s_example(tmp_path):
    page = (REPOSITORY / "docs/video.md").read_text()
    example = page.split("\n## ")[1]
    path, outputs = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", []
    for kind, block in re.findall(r"```(sh|python)\n(.*?)```", example, re.S):
        shell = ("bash", "-e") if kind == "sh" else (sys.executable,)
        result = call(*shell, "-c", block, cwd=tmp_path, PATH=path)
        assert result.returncode == 0, result.stderr
        outputs.append(result.stdout)
    assert "['bars.mp4#0'] ['moving colour bars'] torch.Size([1, 4, 9, 12, 21])" in outputs[2]
    report = json.loads(outputs[3])
    assert (report["samples"], report["encoded"]["vae_moments"]) == (5, 2)
