"""Runs the products of a network in float16, although its activations are too large for that type.

A convolution is linear. So its input can be multiplied by a power of two that makes both the input
and the output fit, and the output divided by it again in float32, which rounds nothing. Everything
between these layers stays in float32: the norms, the activation functions and the residual sums.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.models.substitution import in_type, sharing_weights

# float16 ends at 65,504, so later samples may reach 16 times the activations that were measured.
_LARGEST_SCALED = 2.0**12


class Rescaled(Module):
    """This stands in for a convolution or a linear layer, and computes its product in float16."""

    def __init__(self, plain: Any, scale: float, output_type: torch.dtype) -> None:
        super().__init__()
        self.core: Any = in_type(plain, torch.float16, kept=())
        self.core.register_parameter("bias", None)
        self.bias = plain.bias
        self.scale = scale
        self._output_type = output_type

    def forward(self, features: Tensor) -> Tensor:
        product = self.core((features * self.scale).half())
        bias = self.bias.view(-1, *[1] * (self.core.weight.ndim - 2))
        return torch.add(bias, product, alpha=1 / self.scale).to(self._output_type)


def rescaled(
    body: Module, layers: Mapping[str, torch.dtype], run: Callable[[Module], object]
) -> Module:
    """Return a variant of a float32 network in which the named layers are `Rescaled`.

    `layers` gives the type in which each hands on its output. `run` calls a network on the samples
    whose activations decide the scales.
    """
    variant = sharing_weights(body)
    for name, largest in _largest_activations(body, layers, run).items():
        layer = Rescaled(body.get_submodule(name), _scale_for(largest), layers[name])
        variant.set_submodule(name, layer)
    return variant


def _scale_for(largest: float) -> float:
    if not _LARGEST_SCALED < largest < math.inf:
        return 1.0
    return 2.0 ** math.floor(math.log2(_LARGEST_SCALED / largest))


def _largest_activations(
    body: Module, layers: Mapping[str, torch.dtype], run: Callable[[Module], object]
) -> dict[str, float]:
    """Return the largest magnitude that goes into or comes out of each layer."""
    largest: dict[str, Tensor] = {}

    def record(name: str, _: Module, inputs: tuple[Tensor], output: Tensor) -> None:
        magnitudes = (tensor.norm(math.inf) for tensor in (inputs[0], output))
        largest[name] = torch.maximum(*magnitudes)

    watched = sharing_weights(body)
    for name in layers:
        watched.get_submodule(name).register_forward_hook(partial(record, name))
    run(watched)
    return {name: float(magnitude) for name, magnitude in largest.items()}
