import numpy as np
import pytest
import torch

from latent_assets.models.device import find_device
from latent_assets.models.runner import Runner
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, encoder, run_model, vae

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_pixels_arrive_channels_last():
    pixels = find_device().upload(crops(32))
    assert pixels.is_cuda
    assert pixels.is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_array_equal((pixels * 255).round().permute(0, 2, 3, 1).cpu(), crops(32))


@pytest.mark.parametrize(
    ("precision", "used", "bound"), [("float32", "float32", 1e-4), ("auto", "float16", 1e-2)]
)
def test_moments_match_the_cpu(vae_folder, precision, used, bound):
    encoded = run_model(vae(vae_folder), crops(256), precision)
    assert encoded.precision == used
    assert reference.worst_error(encoded.values, reference.moments(vae_folder, crops(256))) < bound


def test_compiled_batches_of_any_size_match_the_cpu(vae_folder, caplog):
    images = crops(64, 8)
    encode = encoder(vae(vae_folder), "auto", batch_size=8, compile=True)
    encode(images)
    with torch.compiler.set_stance("fail_on_recompile"):
        values = encode(images[:3]).values
    assert reference.worst_error(values, reference.moments(vae_folder, images[:3])) < 1e-2
    assert "runs without" not in caplog.text


def test_starting_a_batch_waits_for_nothing_and_queued_batches_stay_apart(vae_folder):
    device, images = find_device(), crops(256, 32)
    runner = Runner(vae(vae_folder), device, "float32", "float32")
    runner.start(device.upload(images[:1]), ["first"])()
    torch.cuda.set_sync_debug_mode("error")
    try:
        waits = [runner.start(device.upload([image]), ["key"]) for image in images]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    results = [wait() for wait in waits]
    values = np.concatenate([result.values for result in results])
    assert reference.worst_error(values, reference.moments(vae_folder, images)) < 1e-4
    assert all(result.seconds > 0 for result in results)
