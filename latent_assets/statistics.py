"""Per-channel statistics that merge exactly, however the data was split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The bounds that diffusers and the published trainers put on a log-variance before using it.
LOG_VARIANCE_RANGE = (-30.0, 20.0)


@dataclass(frozen=True, eq=False)
class ChannelStats:
    """`count` values in each channel, with their mean and sum of squared deviations, each (C,)."""

    count: int
    mean: NDArray[np.float64]
    squared_deviations: NDArray[np.float64]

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
