"""These tests need a GPU, and neither the network nor Dagster."""

import gc
import shutil
from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from latent_assets.models import FEATURE_MODELS, precisions
from latent_assets.models.device import Device, find_device
from latent_assets.models.runner import Runner
from latent_assets_tests import reference, reference_networks, seeded
from latent_assets_tests.datasets import write_files
from latent_assets_tests.models.running import crops, encoder, run_model, vae
from latent_assets_tests.models.video_vaes import (
    CONFIGS,
    moments_by_diffusers,
    noise_clips,
    save_video_vae,
    video_vae,
)

pytest.importorskip("triton")
from latent_assets_tests.models.kernel_cases import *  # noqa: F403

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(scope="module")
def wide_vae(tmp_path_factory):
    """It is wide enough for cuDNN to use tensor cores, and so TF32."""
    return seeded.save_vae(tmp_path_factory.mktemp("wide"), (64, 128, 256), norm_num_groups=32)


def test_pixels_arrive_channels_last():
    pixels = find_device().upload(crops(32))
    assert pixels.is_cuda
    assert pixels.is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_array_equal((pixels * 255).round().permute(0, 2, 3, 1).cpu(), crops(32))


@pytest.mark.parametrize(
    ("precision", "used", "least", "most"),
    [
        ("float32", "float32", 0, 1e-4),
        ("tf32", "tf32", 1e-4, 1e-2),
        ("auto", "float16", 1e-4, 1e-2),
        ("bfloat16", "bfloat16", 1e-3, 1e-1),
    ],
)
def test_moments_match_the_cpu(wide_vae, precision, used, least, most):
    if used != "float32" and used not in find_device().fast_precisions():
        pytest.skip(f"This GPU has no {used}.")
    images = [image[:104] for image in crops(128, 3)]
    encoded = run_model(vae(wide_vae), images, precision)
    assert [(f.precision, f.fast_path) for f in encoded.usage.forms] == [(used, "fused kernels")]
    assert least < reference.worst_error(encoded.values, reference.moments(wide_vae, images)) < most


@pytest.mark.parametrize("attention", ["neighborhood", "none"])
def test_cheaper_attention_matches_the_cpu(vae_folder, attention):
    model, images = vae(vae_folder, attention=attention), crops(160)
    encoded = run_model(model, images)
    assert encoded.usage.forms[0].fast_path == "fused kernels"
    on_cpu = run_model(model, images, device=Device())
    assert reference.worst_error(encoded.values, on_cpu.values) < 1e-4


def test_attention_between_the_blocks_of_a_level_is_fused_too(tmp_path):
    weights = seeded.latent_diffusion_vae()
    torch.save({"model": weights}, tmp_path / "kl16.ckpt")
    encoded = run_model(vae(tmp_path / "kl16.ckpt", 64), crops(64))
    assert encoded.usage.forms[0].fast_path == "fused kernels"
    expected = reference_networks.latent_diffusion_moments(weights, crops(64))
    assert reference.worst_error(encoded.values, expected) < 1e-4


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_weights_that_overflow_run_rescaled(wide_vae, tmp_path, precision):
    folder = seeded.overflow_float16(shutil.copytree(wide_vae, tmp_path / "vae"))
    encoded = run_model(vae(folder), crops(128), precision)
    assert (encoded.precision, encoded.usage.forms[0].is_rescaled) == ("float16", True)
    assert reference.worst_error(encoded.values, reference.moments(folder, crops(128))) < 1e-2


def test_only_the_rows_that_overflow_are_redone_with_weights_loaded_again(tmp_path, monkeypatch):
    monkeypatch.setattr(precisions, "LARGE_BYTES", 0)
    folder, (dark, bright) = seeded.save_vae_that_overflows_on_white(tmp_path)
    encode = encoder(vae(folder, pixel_range=(0, 1)), "auto")
    encode([dark])
    encoded = encode([dark, bright, dark])
    assert (encoded.precision, encoded.usage.redone) == ("float16, float32", 1)
    expected = reference.moments(folder, [dark, bright, dark], lambda pixels: pixels)
    assert reference.worst_error(encoded.values, expected) < 1e-2
    assert reference.worst_error(encoded.values[1:2], expected[1:2]) < 1e-4


def test_large_float32_weights_leave_the_device(wide_vae, monkeypatch):
    def bytes_in_use():
        gc.collect()
        return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)

    def bytes_held():
        before = bytes_in_use()
        encode = encoder(vae(wide_vae), "float16")
        encode(crops(32))
        return bytes_in_use() - before

    bytes_held()  # The libraries allocate their workspaces on the first call.
    with_both = bytes_held()
    monkeypatch.setattr(precisions, "LARGE_BYTES", 0)
    assert 0 < bytes_held() < 0.4 * with_both


@pytest.fixture
def program_that_wants_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("program_that_wants_tf32")
def test_one_compiled_graph_gives_float32_in_a_program_that_wants_tf32(tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))
    weights = seeded.plain_vit(768, 16, 16)
    save_file(weights, tmp_path / "vit.safetensors")
    model = FEATURE_MODELS["dinov1-vit-b"](str(tmp_path / "vit.safetensors"), 256)
    images = crops(256, 4)
    encode = encoder(model, batch_size=4, compile=True)
    encode(images)
    with torch.compiler.set_stance("fail_on_recompile"):
        encoded = encode(images[:3])
    assert encoded.usage.forms[0].fast_path == "torch.compile"
    expected = reference_networks.vit_tokens(weights, images[:3], 12, 256)
    assert reference.worst_error(encoded.values, expected) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_clips_match_the_cpu(tmp_path, name):
    clips = noise_clips(25)  # Every class takes this length whole.
    expected = moments_by_diffusers(save_video_vae(tmp_path, name), clips)
    # Mochi's Fourier features of the pixels amplify rounding, so it fails in half precision.
    bounds = {"float32": 1e-4} if name == "Mochi" else {"float32": 1e-4, "auto": 1e-2}
    for precision, bound in bounds.items():
        encoded = run_model(video_vae(tmp_path), clips, precision)
        assert reference.worst_error(encoded.values, expected) < bound
        assert encoded.usage.forms[0].fast_path == ("fused kernels" if "Wan" in name else None)


def test_wans_memory_grows_only_by_the_clip_itself(tmp_path):
    save_video_vae(tmp_path, base_dim=96)
    encode = encoder(video_vae(tmp_path), "float16")

    def peak_bytes(frames):
        torch.cuda.reset_peak_memory_stats()
        encode(noise_clips(frames, 128, 128, count=1))
        return torch.cuda.max_memory_allocated()

    peak_bytes(13)  # The first call also runs float32.
    bytes_of_a_frame = 128 * 128 * 3 * 4
    assert peak_bytes(53) - peak_bytes(13) < 40 * 6 * bytes_of_a_frame


def test_audio_matches_the_cpu(oobleck_folder):
    clips = [np.random.default_rng(0).uniform(-1, 1, (2, 44100)).astype(np.float32)]
    encoded = run_model(vae(oobleck_folder, None), clips)
    expected = reference.audio_moments(oobleck_folder, clips)
    assert reference.worst_error(encoded.values, expected) < 1e-4


@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-4), ("auto", 1e-2)])
def test_starting_a_batch_waits_for_nothing_and_queued_batches_stay_apart(
    vae_folder, precision, bound
):
    device, images = find_device(), crops(256, 32)
    runner = Runner(vae(vae_folder), device, precision, "float32")
    runner.start(device.upload(images[:1]), ["first"])()
    torch.cuda.set_sync_debug_mode("error")
    try:
        waits = [runner.start(device.upload([image]), ["key"]) for image in images]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    results = [wait() for wait in waits]
    values = np.concatenate([result.values for result in results])
    assert reference.worst_error(values, reference.moments(vae_folder, images)) < bound
    assert all(result.seconds > 0 and result.usage.forms[0].fast_path for result in results)


def test_a_whole_run_with_captions_matches_the_cpu(project, tmp_path):
    captions = {name.replace(".jpg", ".txt"): name.encode() for name in project.files}
    write_files(project.source, captions)
    project.settings |= {"text": seeded.save_clip(tmp_path / "clip"), "num_workers": 2}
    assert project.run() == (10, 0, 10)
    on_gpu = [project.by_key(column) for column in ("moments", "text/clip")]
    shutil.rmtree(project.store)
    project.run(devices="cpu")
    for found, column in zip(on_gpu, ("moments", "text/clip"), strict=True):
        errors = [reference.worst_error([found[k]], [v]) for k, v in project.by_key(column).items()]
        assert 1e-5 < max(errors) < 1e-2
