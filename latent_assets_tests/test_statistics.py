from functools import reduce

import numpy as np
import pytest

from latent_assets.statistics import ChannelStats


@pytest.mark.parametrize("cuts", [[], [1], [500], [1, 2, 3, 700]])
@pytest.mark.parametrize("offset", [0, 1e8])
def test_merged_parts_equal_numpy_over_the_whole(cuts, offset):
    values = np.random.default_rng(0).normal(offset, [1, 5, 0.1], (1000, 3))
    parts = [ChannelStats(len(p), p.mean(0), p.var(0) * len(p)) for p in np.split(values, cuts)]
    merged = reduce(ChannelStats.merge, parts)
    assert merged.count == 1000
    np.testing.assert_allclose(merged.mean, values.mean(0), rtol=1e-12)
    np.testing.assert_allclose(merged.std, values.std(0), rtol=1e-6 if offset else 1e-12)
