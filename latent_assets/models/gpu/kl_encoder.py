"""The encoder of an `AutoencoderKL`, with all work between its convolutions in fused kernels.

Each step hands on the terms of a sum that it has not worked out, such as a convolution's output,
its bias and a residual. The next step adds them up in the pass that it needs anyway.
"""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.autoencoders.vae import Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional

from latent_assets.models.gpu.group_norm import Feed, Measured, Term, measured, normalized, summed
from latent_assets.models.rescaling import Rescaled
from latent_assets.models.vaes.attention import attended

_BLOCK_TYPES = {"DownEncoderBlock2D", "AttnDownEncoderBlock2D"}

Terms = list[Term]


def fused_encoder(layer: Any) -> nn.Module | None:
    suits = (
        type(layer) is Encoder
        and all(type(block).__name__ in _BLOCK_TYPES for block in layer.down_blocks)
        and all(map(_is_ordinary, _steps_of(layer)))
    )
    return _FusedEncoder(layer) if suits else None


def _steps_of(encoder: Any) -> Iterator[Any]:
    """Yield the residual blocks, attention blocks and downsamplers in the order that they run."""
    for block in encoder.down_blocks:
        for number, residual in enumerate(block.resnets):
            yield residual
            yield from getattr(block, "attentions", [])[number : number + 1]
        yield from block.downsamplers or []
    first, second = encoder.mid_block.resnets
    yield from (first, *filter(None, encoder.mid_block.attentions), second)


def _is_ordinary(step: Any) -> bool:
    if isinstance(step, ResnetBlock2D):
        return isinstance(step.nonlinearity, nn.SiLU) and step.output_scale_factor == 1
    if isinstance(step, Attention):
        return step.heads == 1 and step.rescale_output_factor == 1
    return isinstance(step, Downsample2D) and step.use_conv and step.padding == 0


class _FusedEncoder(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain = plain
        self._steps = list(_steps_of(plain))
        self._stream_type = plain.conv_in.weight.dtype

    def forward(self, pixels: Tensor) -> Tensor:
        plain = self.plain
        terms = [_apply(plain.conv_in, pixels.permute(0, 2, 3, 1))]
        for step in self._steps:
            if isinstance(step, ResnetBlock2D):
                terms = self._residual(step, terms)
            elif isinstance(step, Attention):
                terms = self._attention(step, terms)
            else:
                terms = [_apply(step.conv, summed(terms, _feed_of(step.conv), padding=1))]
        last = _after_norm(plain.conv_out, plain.conv_norm_out, self._measured(terms))
        return summed([last], Feed(self._stream_type)).permute(0, 3, 1, 2)

    def _residual(self, block: Any, terms: Terms) -> Terms:
        stream = self._measured(terms)
        hidden = self._measured([_after_norm(block.conv1, block.norm1, stream)])
        branch = _after_norm(block.conv2, block.norm2, hidden)
        if shortcut := block.conv_shortcut:
            return [branch, _apply(shortcut, summed([stream.term], _feed_of(shortcut)))]
        return [branch, stream.term]

    def _attention(self, block: Any, terms: Terms) -> Terms:
        stream, last = self._measured(terms), block.to_out[0]

        def project(layer: nn.Module) -> Tensor:
            projected = _after_norm(layer, block.group_norm, stream, silu=False)
            return summed([projected], Feed(projected.values.dtype))

        mixed = attended(block, project).contiguous()
        return [_apply(last, summed([Term(mixed)], _feed_of(last))), stream.term]

    def _measured(self, terms: Terms) -> Measured:
        return measured(terms, self._stream_type)


def _after_norm(layer: Any, norm: nn.GroupNorm, features: Measured, silu: bool = True) -> Term:
    return _apply(layer, normalized(features, norm, _feed_of(layer), silu))


def _feed_of(layer: Any) -> Feed:
    if isinstance(layer, Rescaled):
        return Feed(torch.float16, layer.input_gain)
    return Feed(layer.weight.dtype)


def _apply(layer: Any, fed: Tensor) -> Term:
    """Run a convolution or a linear layer on what it is to be fed, and leave its bias for later."""
    core, gain = (layer.core, layer.output_gain) if isinstance(layer, Rescaled) else (layer, 1.0)
    if isinstance(core, nn.Linear):
        values = functional.linear(fed, core.weight)
    else:
        image = fed.permute(0, 3, 1, 2)
        image = functional.conv2d(image, core.weight, None, core.stride, core.padding)
        values = image.permute(0, 2, 3, 1).contiguous()
    return Term(values, gain, layer.bias)
