import numpy as np
import pytest
import torch

from latent_assets.models.device import Device
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, run_model, vae

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_pixels_arrive_channels_last():
    pixels = Device().upload(crops(32))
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
