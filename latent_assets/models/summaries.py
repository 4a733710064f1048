"""A batch's channel statistics, taken in float64 on the device that holds it."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_assets.models.contract import Description
from latent_assets.models.storing import cast
from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.statistics import ChannelStats

_VALUES_IN_CACHE = 2**16


class Summary(NamedTuple):
    """Per channel. For a posterior it is that of a sample: its noise adds to the deviations."""

    values_per_channel: int
    mean: Tensor
    squared_deviations: Tensor
    is_finite: Tensor
    """This says for each sample whether all its values are."""


def summarize(values: Tensor, description: Description) -> Summary:
    """Of (B, *dimensions)."""
    return (in_numpy if values.is_cpu else in_torch)(values, description)


def in_torch(values: Tensor, description: Description) -> Summary:
    """Nothing here waits for a GPU."""
    if description.is_discrete:
        table = values.reshape(-1, 1).double()
    else:
        table = values.movedim(description.channel_axis, -1).flatten(end_dim=-2).double()
    mean = table.mean(0)
    is_finite = values.isfinite().flatten(1).all(1)
    noise: Tensor | float = 0.0
    if description.is_posterior:
        table, log_variance = table.chunk(2, dim=1)
        noise = log_variance.clamp(*LOG_VARIANCE_RANGE).exp().sum(0)
        mean = mean[: table.shape[1]]
    return Summary(len(table), mean, table.sub_(mean).square_().sum(0) + noise, is_finite)


def in_numpy(values: Tensor, description: Description) -> Summary:
    """torch would wake its threads, which then spin for milliseconds on the decoders' cores."""
    batch = cast(values, torch.float32).numpy()  # numpy widens float16 several times slower
    step = max(_VALUES_IN_CACHE // batch[0].size, 1)
    parts = (batch[start : start + step] for start in range(0, len(batch), step))
    with np.errstate(invalid="ignore"):
        stats = reduce(ChannelStats.merge, map(description.statistics_of, parts))
    found = (
        stats.mean,
        stats.squared_deviations,
        np.isfinite(batch).all(tuple(range(1, batch.ndim))),
    )
    return Summary(stats.count, *map(torch.as_tensor, found))
