"""A batch's channel statistics, taken in float64 on the device that holds it."""

import torch

from latent_assets.models.contract import Description
from latent_assets.posterior import LOG_VARIANCE_RANGE


def summarize(
    values: torch.Tensor, description: Description
) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The count, mean and sum of squared deviations of each channel of (B, *dimensions).

    For a posterior they are those of a sample from it: its noise adds to the deviations.
    """
    channels_last = values.movedim(description.channel_axis, -1)
    table = channels_last.flatten(end_dim=-2).double()
    noise: torch.Tensor | float = 0.0
    if description.is_posterior:
        table, log_variance = table.chunk(2, dim=1)
        noise = log_variance.clamp(*LOG_VARIANCE_RANGE).exp().sum(0)
    mean = table.mean(0)
    return len(table), mean, table.sub_(mean).square_().sum(0) + noise
