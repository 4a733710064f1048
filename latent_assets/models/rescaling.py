"""Runs the products of a network in float16, although its activations are too large for that type.

A convolution is linear. So its weights and its input can be multiplied by powers of two that make
them and the output fit, and the output divided by those again in float32, which rounds nothing.
Everything between these layers stays in float32: the norms, the activation functions and the
residual sums.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from latent_assets.models.substitution import sharing_weights

# float16 ends at 65,504, so later samples may reach 16 times the activations that were measured.
_LARGEST_SCALED = 2.0**12


class Peaks(NamedTuple):
    """These are the largest magnitudes that went into a layer and came out of it."""

    input: float
    output: float


class Rescaled(Module):
    """This stands in for a convolution or a linear layer, and computes its product in float16."""

    def __init__(self, plain: Any, peaks: Peaks, output_type: torch.dtype) -> None:
        super().__init__()
        weight_scale = _scale_for(float(plain.weight.norm(math.inf)), limit=1)
        self.core: Any = sharing_weights(plain)
        self.core.weight = Parameter((plain.weight * weight_scale).half(), requires_grad=False)
        self.core.bias, self.bias = None, plain.bias
        self.input_gain = _scale_for(max(peaks.input, peaks.output * weight_scale), _LARGEST_SCALED)
        self.output_gain = 1 / (self.input_gain * weight_scale)
        self._output_type = output_type

    def forward(self, features: Tensor) -> Tensor:
        product = self.core((features * self.input_gain).half())
        bias = self.bias.view(-1, *[1] * (self.core.weight.ndim - 2))
        return torch.add(bias, product, alpha=self.output_gain).to(self._output_type)


def rescaled(
    body: Module, layers: Mapping[str, torch.dtype], run: Callable[[Module], object]
) -> Module:
    """Return a variant of a float32 network in which the named layers are `Rescaled`.

    `layers` gives the type in which each hands on its output. `run` calls a network on the samples
    whose activations decide the scales.
    """
    variant = sharing_weights(body)
    for name, peaks in _measure_peaks(body, layers, run).items():
        variant.set_submodule(name, Rescaled(body.get_submodule(name), peaks, layers[name]))
    return variant


def _scale_for(largest: float, limit: float) -> float:
    """Return the power of two that brings a magnitude down to the limit, or 1 if it is below."""
    return 2.0 ** math.floor(math.log2(limit / largest)) if limit < largest < math.inf else 1.0


def _measure_peaks(
    body: Module, layers: Mapping[str, torch.dtype], run: Callable[[Module], object]
) -> dict[str, Peaks]:
    peaks: dict[str, Peaks] = {}

    def record(name: str, _: Module, inputs: tuple[Tensor], output: Tensor) -> None:
        peaks[name] = Peaks(float(inputs[0].norm(math.inf)), float(output.norm(math.inf)))

    watched = sharing_weights(body)
    for name in layers:
        watched.get_submodule(name).register_forward_hook(partial(record, name))
    run(watched)
    return peaks
