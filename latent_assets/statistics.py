"""Per-channel statistics that merge exactly, however the data was split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.posterior import LOG_VARIANCE_RANGE


@dataclass(frozen=True, eq=False)
class ChannelStats:
    """`count` values in each channel, with their mean and sum of squared deviations, each (C,)."""

    count: int
    mean: NDArray[np.float64]
    squared_deviations: NDArray[np.float64]

    @staticmethod
    def of_posterior(moments: NDArray[Any]) -> "ChannelStats":
        """Those of a sample from (B, 2C, ...): its noise adds to the deviations."""
        table = np.moveaxis(moments, 1, 0).reshape(moments.shape[1], -1).astype(np.float64)
        means, log_variances = np.split(table, 2)
        noise = np.exp(log_variances.clip(*LOG_VARIANCE_RANGE)).sum(1)
        return ChannelStats(table.shape[1], means.mean(1), means.var(1) * table.shape[1] + noise)

    @property
    def std(self) -> NDArray[np.float64]:
        """The population standard deviation, (C,)."""
        return np.sqrt(self.squared_deviations / self.count)

    def merge(self, other: "ChannelStats") -> "ChannelStats":
        # Chan's update: sums of raw squares would cancel where the mean dwarfs the spread.
        count = self.count + other.count
        gap = other.mean - self.mean
        return ChannelStats(
            count,
            self.mean + gap * (other.count / count),
            self.squared_deviations
            + other.squared_deviations
            + gap**2 * (self.count * other.count / count),
        )
