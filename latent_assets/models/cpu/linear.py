"""This module prepacks a linear layer's weights for oneDNN, to avoid reordering on every call."""

from functools import cached_property

import torch

_MIN_WEIGHTS = 2**16  # For smaller layers, oneDNN's call overhead outweighs the gain.
_TYPICAL_ROWS = 1024


def faster_linear(layer: torch.nn.Module) -> torch.nn.Module | None:
    suits = type(layer) is torch.nn.Linear and layer.weight.numel() >= _MIN_WEIGHTS
    return _PackedLinear(layer) if suits else None


def packed(weight: torch.Tensor) -> torch.Tensor:
    laid_out: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return laid_out


class _PackedLinear(torch.nn.Linear):
    """This layer is still a `Linear`, since some models use its weights without calling it."""

    def __init__(self, plain: torch.nn.Module) -> None:
        vars(self).update(vars(plain))

    @cached_property
    def _packed(self) -> torch.Tensor:
        """Pack the weights lazily, since a fused block may replace this layer before it runs."""
        return packed(self.weight)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        output: torch.Tensor = linear(input, self._packed, self.bias, "none", [], "")
        return output
