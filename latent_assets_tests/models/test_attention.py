import pytest
import torch

from latent_assets.models.vaes.attention import neighborhood_attention
from latent_assets_tests import reference, reference_networks, seeded
from latent_assets_tests.models.running import crops, run_model, vae

MODES = {
    "full": reference_networks.attend_to_all,
    "neighborhood": reference_networks.attend_to_windows,
    "none": reference_networks.attend_to_nothing,
}


@pytest.mark.parametrize("grid", [(17, 17), (20, 23), (24, 25), (41, 32), (5, 30), (1, 1)])
def test_neighborhoods_equal_a_direct_computation(grid):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, *grid, 16)
    expected = torch.stack(list(map(reference_networks.attend_to_windows, q, k, v)))
    torch.testing.assert_close(neighborhood_attention(q, k, v), expected, atol=2e-6, rtol=0)


def test_each_mode_in_a_whole_encoder_has_its_own_values_and_fingerprint(tmp_path):
    weights = seeded.latent_diffusion_vae((32, 64), channels=4)
    torch.save(weights, tmp_path / "vae.pt")
    images, results, settings = crops(48), [], []
    for mode, attend in MODES.items():
        model = vae(tmp_path / "vae.pt", 48, attention=mode)
        values = run_model(model, images).values
        expected = reference_networks.latent_diffusion_moments(weights, images, attend)
        assert reference.worst_error(values, expected) < 1e-4
        assert all(reference.worst_error(values, other) > 1e-2 for other in results)
        assert model.description.settings not in settings
        results.append(values)
        settings.append(model.description.settings)
