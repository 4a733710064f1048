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
    def of(values: NDArray[Any], channel_axis: int, is_posterior: bool) -> "ChannelStats":
        """For a posterior they are those of a sample from it: its noise adds to the deviations."""
        channels_last = np.moveaxis(values, channel_axis, -1)
        table = channels_last.astype(np.float64, order="C").reshape(-1, values.shape[channel_axis])
        noise = 0.0
        if is_posterior:
            table, log_variances = np.split(table, 2, axis=1)
            noise = np.exp(log_variances.clip(*LOG_VARIANCE_RANGE)).sum(0)
        mean = table.mean(0)
        table -= mean
        return ChannelStats(len(table), mean, np.einsum("nc,nc->c", table, table) + noise)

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
