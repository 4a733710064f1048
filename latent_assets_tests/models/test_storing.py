import numpy as np
import pytest
import torch

from latent_assets.models import Description, storing
from latent_assets_tests import reference

MOMENTS = Description({}, {}, ("channel", "height", "width"), (8, 5, 5), is_posterior=True)


@pytest.fixture(params=[8, 400, 10**6, "as on a GPU"])
def moments(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(storing, "in_numpy", storing.in_torch)
    else:
        monkeypatch.setattr(storing, "_VALUES_IN_CACHE", request.param)
    values = torch.randn(3, 8, 5, 5, generator=torch.Generator().manual_seed(0))
    values[:, 0] += 1e4
    return values


def test_parts_of_any_size_give_the_statistics_of_the_whole(moments):
    count, mean, deviations, is_finite = storing.summarize(moments, MOMENTS)
    expected = reference.latent_statistics(moments.numpy())
    np.testing.assert_allclose((mean, (deviations / count).sqrt()), expected, rtol=1e-9)
    assert is_finite.tolist() == [True] * 3


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (2, 7, 4, 4)], ids=["mean", "log-variance"])
def test_one_value_that_is_not_finite_shows(moments, place, value):
    moments[place] = value
    is_finite = storing.summarize(moments, MOMENTS).is_finite
    assert is_finite.tolist() == [row != place[0] for row in range(3)]
