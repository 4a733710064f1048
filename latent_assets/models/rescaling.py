"""This module runs convolutions and linear layers in float16 where activations would overflow.

A convolution is linear, so its weights and input can be scaled by powers of two until they and the
output fit float16. The output is then unscaled in float32, which adds no rounding error. Everything
between these layers stays in float32: the norms, the activation functions and the residual sums.

Networks that overflow also tend to amplify rounding errors. A channel often has a large constant
offset, so a convolution subtracts it first, and adds its contribution back in float32.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Conv2d, Module, Parameter, functional

from latent_assets.models.fast_paths import sharing_weights

# The float16 maximum is 65,504, so this leaves 16x headroom over the measured activations.
_LARGEST_SCALED = 2.0**12
_SAMPLES_PER_SIDE = 8


class Peaks(NamedTuple):
    """The peaks are the largest magnitudes that went into a layer and came out of it."""

    input: float
    output: float


class Rescaled(Module):
    """This layer replaces a linear layer, and does the matrix multiplication in float16."""

    def __init__(self, plain: Any, peaks: Peaks, output_type: torch.dtype) -> None:
        super().__init__()
        weight_scale = _scale_for(float(plain.weight.norm(math.inf)), limit=1)
        self.core: Any = sharing_weights(plain)
        self.core.weight = Parameter((plain.weight * weight_scale).half(), requires_grad=False)
        self.core.register_parameter("bias", None)
        self.bias = plain.bias
        self.input_gain = _scale_for(max(peaks.input, peaks.output * weight_scale), _LARGEST_SCALED)
        self.output_gain = 1 / (self.input_gain * weight_scale)
        self._output_type = output_type

    @staticmethod
    def of(plain: Module, peaks: Peaks, output_type: torch.dtype) -> "Rescaled":
        kind = RescaledConvolution if isinstance(plain, Conv2d) else Rescaled
        return kind(plain, peaks, output_type)

    def forward(self, features: Tensor) -> Tensor:
        return self._product(features, self.bias)

    def _product(self, features: Tensor, bias: Tensor) -> Tensor:
        product = self.core((features * self.input_gain).half())
        return torch.add(bias, product, alpha=self.output_gain).to(self._output_type)


class RescaledConvolution(Rescaled):
    """This layer pads its input and subtracts a centre before the float16 convolution."""

    def __init__(self, plain: Any, peaks: Peaks, output_type: torch.dtype) -> None:
        super().__init__(plain, peaks, output_type)
        self.padding: int = plain.padding[0]
        self.core.padding = (0, 0)
        self.kernel_sums = Parameter(plain.weight.sum((2, 3)), requires_grad=False)

    def bias_for(self, centre: Tensor) -> Tensor:
        """Return the output for an image that is `centre` everywhere. Both are (B, channels)."""
        return functional.linear(centre, self.kernel_sums, self.bias)

    def forward(self, features: Tensor) -> Tensor:
        centre = sample_pixels(features.permute(0, 2, 3, 1)).mean((1, 2))
        centred = functional.pad(features, [self.padding] * 4) - centre[..., None, None]
        return self._product(centred, self.bias_for(centre)[..., None, None])


def sample_pixels(grid: Tensor) -> Tensor:
    """Subsample (B, H, W, C) on a coarse grid, with odd strides to avoid aliasing fine stripes."""
    down, across = (side // _SAMPLES_PER_SIDE | 1 for side in grid.shape[1:3])
    return grid[:, down // 2 :: down, across // 2 :: across]


def rescaled(
    body: Module, layers: Mapping[str, torch.dtype], run: Callable[[Module], object]
) -> Module:
    """Return a copy of a float32 network in which the named layers are `Rescaled`.

    `layers` gives each layer's output dtype. `run` calls a network on the calibration samples,
    whose activations determine the scales.
    """
    watched, result = sharing_weights(body), sharing_weights(body)
    peaks: dict[str, Peaks] = {}

    def record(name: str, _: Module, inputs: tuple[Tensor], output: Tensor) -> None:
        peaks[name] = Peaks(float(inputs[0].norm(math.inf)), float(output.norm(math.inf)))

    for name in layers:
        watched.get_submodule(name).register_forward_hook(partial(record, name))
    run(watched)
    for name, found in peaks.items():
        result.set_submodule(name, Rescaled.of(body.get_submodule(name), found, layers[name]))
    return result


def _scale_for(largest: float, limit: float) -> float:
    """Return the power of two that brings a magnitude down to the limit, or 1 if it is below."""
    return 2.0 ** math.floor(math.log2(limit / largest)) if limit < largest < math.inf else 1.0
