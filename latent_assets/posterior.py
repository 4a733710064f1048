"""This module draws latents from stored moments, for a trainer or an export.

One sample's moments are C means and then C log-variances, along the first axis.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.hashing import digest_json

# diffusers and the published trainers clip a log-variance to these bounds before using it.
LOG_VARIANCE_RANGE = (-30.0, 20.0)


def mean_and_std(moments: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Split moments (2C, ...) into the mean and the standard deviation, each (C, ...)."""
    mean, log_variance = np.split(moments.astype(np.float32), 2)
    return mean, np.exp(log_variance.clip(*LOG_VARIANCE_RANGE) / 2)


def random_for(*identity: int | str) -> np.random.Generator:
    """Return a generator that depends on these values alone, whatever the process or the order."""
    return np.random.default_rng(int(digest_json(identity), 16))


def draw(moments: NDArray[Any], random: np.random.Generator) -> NDArray[np.float32]:
    """Return one sample (C, ...) of the posterior that the moments (2C, ...) describe."""
    mean, std = mean_and_std(moments)
    return mean + std * random.standard_normal(mean.shape, np.float32)
