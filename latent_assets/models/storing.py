"""This module casts a batch to its storage dtype and computes its statistics, on the device."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_assets import quantization
from latent_assets.models.contract import Description
from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.recipe import StoredType
from latent_assets.statistics import ChannelStats

# Above this size torch uses its thread pool, which then busy-waits for milliseconds on the cores
# that decode samples. For the same reason, statistics on a CPU are computed in numpy.
_VALUES_FOR_ONE_THREAD = 2**15
_VALUES_IN_CACHE = 2**16


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast values to another dtype. On a CPU, small chunks keep torch single-threaded."""
    if not values.is_cpu or values.dtype == dtype:
        return values.to(dtype)
    result = torch.empty(values.shape, dtype=dtype)
    source, target = values.reshape(-1), result.view(-1)
    for start in range(0, len(source), _VALUES_FOR_ONE_THREAD):
        part = slice(start, start + _VALUES_FOR_ONE_THREAD)
        target[part] = source[part]
    return result


def to_stored(computed: Tensor, storage: StoredType) -> tuple[Tensor, Tensor]:
    """Return the tensor to store and the values it decodes to, which are infinite on overflow."""
    if not computed.is_floating_point():
        codes = computed.to(torch.int32)
        return codes, codes.float().masked_fill_(codes.long() != computed.long(), torch.inf)
    if storage != quantization.DTYPE:
        stored = cast(computed, getattr(torch, storage))
        return stored, stored
    exact = computed.float()
    largest = exact.abs().amax(-1, keepdim=True)
    scales = (largest / quantization.TOP_LEVEL).clamp(min=torch.finfo(torch.float32).tiny)
    levels = (exact / scales).round_()
    packed = torch.cat(
        [levels.to(torch.int8), scales.flatten().view(torch.int8).view(*scales.shape[:-1], -1)], -1
    )
    # Trainers get these values as float16, so they must fit that type too.
    return packed, (levels * scales).masked_fill_(largest.half().isinf(), torch.inf)


class Summary(NamedTuple):
    """A summary has float64 statistics per channel. For a posterior they include its variance."""

    values_per_channel: int
    mean: Tensor
    squared_deviations: Tensor
    is_finite: Tensor
    """This tensor says for each sample whether all of its values are finite."""


def summarize(values: Tensor, description: Description) -> Summary:
    """Return the statistics of a batch (B, *dimensions), without waiting for a GPU."""
    return (in_numpy if values.is_cpu else in_torch)(values, description)


def in_torch(values: Tensor, description: Description) -> Summary:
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
    batch = cast(values, torch.float32).numpy()  # numpy widens float16 several times slower.
    step = max(_VALUES_IN_CACHE // batch[0].size, 1)
    parts = (batch[start : start + step] for start in range(0, len(batch), step))
    with np.errstate(invalid="ignore"):
        stats = reduce(ChannelStats.merge, map(description.statistics_of, parts))
    is_finite = np.isfinite(batch).all(tuple(range(1, batch.ndim)))
    found = stats.mean, stats.squared_deviations, is_finite
    return Summary(stats.count, *map(torch.as_tensor, found))
