"""Each preset, from files to what the trainer gets, against its script written plainly."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode

from latent_assets import LatentDataset, open_store
from latent_assets_tests import reference, seeded
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import PHOTOS, encoded, write_files, write_tar
from latent_assets_tests.reference_networks import latent_diffusion_moments
from latent_assets_tests.sounds import noise, sound_file

IN_FLOAT32 = "precision: float32\nstorage: float32"


def awkward_photo():
    """Every crop differs on this size, and `corrected` would turn it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(PHOTOS[0]) as photo:
        return encoded(photo.resize((1543, 1031)), exif=exif)


PHOTO = awkward_photo()


@pytest.fixture
def run(tmp_path):
    write_files(tmp_path / "data", {"cat/1.jpg": PHOTO})

    def run(preset, model, *options, recipe=""):
        path = tmp_path / "recipe.yaml"
        path.write_text(f"preset: {preset}\nsource: data\nstore: out\nnum_workers: 0\n{recipe}")
        as_json("run", path, "--vae-path", model, *options)
        return open_store(tmp_path / "out")

    return run


def assert_holds(store, column, expected):
    assert reference.worst_error(store.read(column, range(len(store))), expected) < 1e-4


@pytest.mark.parametrize("size", [256, 512])
def test_repa(run, vae_folder, size):
    store, crops = run(f"repa-{size}", vae_folder), [reference.adm_crop(PHOTO, size)]
    assert_holds(store, "moments", reference.moments(vae_folder, crops))
    tokens = reference.patch_tokens("facebook/dinov2-base", crops)
    assert_holds(store, "features/dinov2-vit-b", tokens)


def test_edm2(run, vae_folder):
    store, crops = run("edm2-512", vae_folder), [reference.adm_crop(PHOTO, 512)]
    assert_holds(store, "moments", reference.moments(vae_folder, crops, lambda pixels: pixels))
    raw, scaled = (LatentDataset(store.path, how)[0]["latents"] for how in ("none", "model"))
    scale = torch.tensor([0.11990407, 0.10822511, 0.13477089, 0.15243903]).view(4, 1, 1)
    bias = torch.tensor([-0.69664264, -0.3517316, -0.01617251, 0.32774392]).view(4, 1, 1)
    torch.testing.assert_close(scaled, raw * scale + bias)


def test_mar(run, tmp_path):
    weights, crop = seeded.latent_diffusion_vae(), reference.adm_crop(PHOTO, 256)
    torch.save({"model": weights}, tmp_path / "kl16.ckpt")
    store = run("mar-256", tmp_path / "kl16.ckpt")
    assert_holds(store, "moments", latent_diffusion_moments(weights, [crop]))
    assert_holds(store, "moments_flip", latent_diffusion_moments(weights, [np.fliplr(crop)]))
    raw, scaled = (LatentDataset(store.path, how)[0]["latents"] for how in ("none", "model"))
    torch.testing.assert_close(scaled, raw * 0.2325)


def test_stable_audio(run, oobleck_folder, tmp_path):
    data = sound_file(noise(48000 * 13, channels=1), 48000)  # longer than a window
    write_files(tmp_path / "data", {"cat/1.WAV": data})
    store = run("stable-audio", oobleck_folder, recipe=IN_FLOAT32)
    assert_holds(
        store, "moments", reference.audio_moments(oobleck_folder, [reference.waveform(data)])
    )


def test_sdxl(run, tmp_path):
    pipeline = seeded.save_vae(tmp_path / "sdxl/vae", (4, 8, 8, 8), scaling_factor=0.13025).parent
    archive = write_tar(tmp_path / "sa_000000.tar", {"./sa_1.jpg": PHOTO}, "w:gz")
    store = run("sdxl-1024", pipeline, "--data-path", archive, recipe=IN_FLOAT32)
    crops = [reference.torchvision_crop(PHOTO, 1024, InterpolationMode.BILINEAR)]
    assert_holds(store, "moments", reference.moments(pipeline, crops, subfolder="vae"))


def test_kdiffusion(run, vae_folder):
    store = run("kdiffusion-512", vae_folder, recipe=IN_FLOAT32)
    crops = [reference.torchvision_crop(PHOTO, 512, InterpolationMode.BICUBIC)]
    expected = reference.moments(vae_folder, crops)
    assert_holds(store, "moments", expected)
    stats = store.stats("latents")
    np.testing.assert_allclose((stats.mean, stats.std), reference.latent_statistics(expected), 1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the reference rounds as a CPU does")
@pytest.mark.parametrize(
    ("options", "dtype"), [([], torch.bfloat16), (["--use-ollin-vae"], torch.float16)]
)
def test_kdiffusion_rounds_as_its_script_does(run, vae_folder, options, dtype):
    store = run("kdiffusion-512", vae_folder, "--side-length", 64, *options)
    crops = [reference.torchvision_crop(PHOTO, 64, InterpolationMode.BICUBIC)]
    expected = reference.moments(
        vae_folder, crops, lambda p: p.to(dtype) * 2 - 1, torch_dtype=dtype
    )
    assert_holds(store, "moments", expected)


@pytest.mark.parametrize("preset", ["sdxl-buckets", "flux-buckets"])
def test_buckets(run, vae_folder, preset):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(PHOTO)))
    crop = upright.resize((832, 1245), Image.Resampling.LANCZOS).crop((0, 14, 832, 1230))
    assert_holds(
        run(preset, vae_folder, recipe=IN_FLOAT32),
        "moments",
        reference.moments(vae_folder, [np.array(crop)]),
    )
