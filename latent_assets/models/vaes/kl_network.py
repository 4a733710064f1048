"""The encoder half of an `AutoencoderKL`."""

from collections import OrderedDict
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Encoder

from latent_assets.models.contract import Network
from latent_assets.models.cpu.depth_first import depth_first
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.cpu.residual import exact_norm, faster_residual
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes.attention import set_attention
from latent_assets.models.vaes.kl_keys import KL_KEYS
from latent_assets.models.weights import Tensors, building, load_strictly, read_weights
from latent_assets.recipe import VaeSettings


class _ToSignedRange(torch.nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels * 2 - 1


def load_encoder(files: ModelFiles, config: dict[str, Any], settings: VaeSettings) -> Network:
    with building(files.name):
        body = _empty_encoder(config)
    load_strictly(body, with_linear_attention(read_weights(files, KL_KEYS)), files.name)
    set_attention(body, settings.attention)
    network = fed_with_pixels(body, settings)
    return network._replace(
        cpu_substitutes=[depth_first, faster_residual, exact_norm, faster_linear],
        gpu_substitutes=[_fused_encoder],
        rescalable=_rescalable_layers(network.body),
    )


def fed_with_pixels(body: torch.nn.Module, settings: VaeSettings) -> Network:
    stretch = _ToSignedRange() if settings.pixel_range == (-1, 1) else torch.nn.Identity()
    if settings.cast_pixels_first:
        stretch, body = torch.nn.Identity(), torch.nn.Sequential(stretch, body)
    return Network(stretch, body)


def with_linear_attention(tensors: Tensors) -> Tensors:
    """Older layouts have 1x1 convolutions where diffusers has linear layers."""
    return {
        name: tensor.squeeze((2, 3)) if ".attentions." in name and tensor.ndim == 4 else tensor
        for name, tensor in tensors.items()
    }


def _fused_encoder(layer: torch.nn.Module) -> torch.nn.Module | None:
    # Triton is imported late, since torch brings it along only on Linux with CUDA.
    from latent_assets.models.gpu.kl_encoder import fused_encoder

    return fused_encoder(layer)


def _rescalable_layers(body: torch.nn.Module) -> dict[str, torch.dtype]:
    """The first convolution is left out: it costs little, and its rounding would matter most.

    Queries, keys and values stay in float16, so that the attention runs in that type too.
    """
    return {
        name: torch.float16 if name.endswith(("to_q", "to_k", "to_v")) else torch.float32
        for name, layer in body.named_modules()
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
        and not name.endswith(("conv_in", "quant_conv"))
    }


def _empty_encoder(config: dict[str, Any]) -> torch.nn.Module:
    arguments = dict(config)
    moment_channels = 2 * arguments.pop("latent_channels")
    has_quant_conv = arguments.pop("use_quant_conv")
    body = torch.nn.Sequential(
        OrderedDict(encoder=Encoder(out_channels=moment_channels // 2, **arguments))
    )
    if has_quant_conv:
        body.add_module("quant_conv", torch.nn.Conv2d(moment_channels, moment_channels, 1))
    return body
