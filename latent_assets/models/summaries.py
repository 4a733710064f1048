"""A batch's channel statistics, taken in float64 on the device that holds it."""

from typing import NamedTuple

from torch import Tensor

from latent_assets.models.contract import Description
from latent_assets.posterior import LOG_VARIANCE_RANGE

_VALUES_IN_CACHE = 2**18


class Summary(NamedTuple):
    """Per channel. For a posterior it is that of a sample: its noise adds to the deviations."""

    values_per_channel: int
    mean: Tensor
    squared_deviations: Tensor
    is_finite: Tensor
    """Whether all values are."""


def summarize(values: Tensor, description: Description) -> Summary:
    """Of (B, *dimensions)."""
    table = values.movedim(description.channel_axis, -1).flatten(end_dim=-2)
    # A CPU is fastest on what stays in its cache, and a GPU with few calls.
    rows = max(_VALUES_IN_CACHE // table.shape[1], 1) if table.is_cpu else len(table)
    count, mean, deviations, is_finite = _of_part(table[:rows], description.is_posterior)
    for start in range(rows, len(table), rows):
        part = _of_part(table[start : start + rows], description.is_posterior)
        gap, share = part.mean - mean, part.values_per_channel / (count + part.values_per_channel)
        deviations += part.squared_deviations + gap.square() * (count * share)
        mean += gap * share
        count += part.values_per_channel
        is_finite &= part.is_finite
    return Summary(count, mean, deviations, is_finite)


def _of_part(part: Tensor, is_posterior: bool) -> Summary:
    table = part.double()
    mean = table.mean(0)
    is_finite = mean.isfinite().all()  # no sum of float32 values overflows in float64
    noise: Tensor | float = 0.0
    if is_posterior:
        table, log_variance = table.chunk(2, dim=1)
        noise = log_variance.clamp(*LOG_VARIANCE_RANGE).exp().sum(0)
        mean = mean[: table.shape[1]]
    return Summary(len(table), mean, table.sub_(mean).square_().sum(0) + noise, is_finite)
