"""The dataset's arithmetic on a real GPU. These tests do not need Dagster."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from latent_assets_tests.training.scaled_store import MOMENTS, normalized, scaled_dataset

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_torch_notices_a_copy_that_waits():
    latents = torch.zeros(4, device="cuda")
    with waiting_forbidden(), pytest.raises(RuntimeError, match="synchronizing"):
        latents.new_tensor(np.ones(4))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
def test_normalizing_and_its_inverse_wait_for_nothing(tmp_path, dtype, bound):
    dataset, means = scaled_dataset(tmp_path), MOMENTS[:, :4]
    latents = torch.tensor(means, dtype=dtype, device="cuda")
    with waiting_forbidden():
        there = dataset.normalize(latents)
        back = dataset.denormalize(there)
    assert (there.dtype, back.dtype) == (dtype, dtype)
    np.testing.assert_allclose(there.cpu(), normalized(means), atol=bound)
    np.testing.assert_allclose(back.cpu(), means, atol=bound)


def test_sampling_waits_for_nothing(tmp_path):
    dataset, moments = scaled_dataset(tmp_path), torch.tensor(MOMENTS, device="cuda")
    generator = torch.Generator("cuda").manual_seed(0)
    with waiting_forbidden():
        drawn = dataset.sample(moments, generator)
    noise = torch.randn(drawn.shape, generator=generator.manual_seed(0), device="cuda")
    expected = MOMENTS[:, :4] + np.exp(MOMENTS[:, 4:] / 2) * noise.cpu().numpy()
    np.testing.assert_allclose(drawn.cpu(), normalized(expected), atol=1e-5)
