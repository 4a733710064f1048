"""This module runs a large network in any precision, with one copy of its weights as saved.

Billions of weights do not fit a device in float32, nor twice in 16 bits. So each linear layer casts
its own matrix when it is called, and everything between those layers stays in float32.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from latent_assets.errors import get_logger
from latent_assets.models.device import Device

logger = get_logger(__name__)

# This much of a GPU is left for the activations, the outputs and one matrix in float32.
_WORKING_BYTES = 4 * 2**30


class CastingLinear(Module):
    """This layer multiplies in float32, or under autocast in that type if it is safe."""

    weight = None
    """The matrix has another name, since T5 would round its activations to the weight's type."""

    def __init__(self, plain: Linear, overflows_float16: bool) -> None:
        super().__init__()
        self.matrix, self.bias = plain.weight, plain.bias
        self.overflows_float16 = overflows_float16

    def forward(self, features: Tensor) -> Tensor:
        matrix, device = self.matrix.to(features.device), features.device.type
        is_unsafe = self.overflows_float16 and torch.get_autocast_dtype(device) == torch.float16
        if torch.is_autocast_enabled(device) and not is_unsafe:
            return functional.linear(features, matrix, self.bias)
        with torch.autocast(device, enabled=False):
            return functional.linear(features.float(), matrix.float(), self.bias)


class InHalfPrecision(Module):
    """This layer runs a network's matrix products in 16 bits, and shares all of its weights."""

    def __init__(self, network: Module, dtype: torch.dtype, device: Device) -> None:
        super().__init__()
        self.network, self.dtype, self.device_type = network, dtype, device.torch_device.type

    def forward(self, inputs: Any) -> Any:
        with torch.autocast(self.device_type, self.dtype, cache_enabled=False):
            return self.network(inputs)


def cast_when_called(network: Module, too_large_for_float16: Container[str]) -> None:
    """Replace the network's linear layers, so that their matrices can keep their type."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, Linear):
            network.set_submodule(name, CastingLinear(layer, name in too_large_for_float16))


def place_what_fits(network: Module, device: Device, name: str) -> None:
    """Move a network to a GPU. The matrices that do not fit are copied there for each call."""
    if not device.is_cuda:
        return
    device.return_unused_memory()
    free_bytes, _ = torch.cuda.mem_get_info()
    excess = sum(weight.nbytes for weight in network.parameters()) + _WORKING_BYTES - free_bytes
    staying: dict[CastingLinear, Tensor] = {}
    for layer in network.modules():
        if isinstance(layer, CastingLinear) and excess > 0:
            excess -= layer.matrix.nbytes
            staying[layer] = layer.matrix
            del layer.matrix
    network.to(device.torch_device)
    for layer, matrix in staying.items():
        layer.matrix = matrix
    if staying:
        logger.warning(
            "%s does not fit in the free memory of %s, so %.1f GB of its weights are copied there "
            "for each batch, which is slower.",
            *(name, device.name, sum(matrix.nbytes for matrix in staying.values()) / 1e9),
        )
