"""This module runs the work between the convolutions of a KL encoder in fused kernels.

Each step returns the unevaluated terms of a sum, such as a convolution's output, its bias and a
residual. The next step adds them while it reads its input, which saves a pass over memory.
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

from latent_assets.models.gpu.group_norm import Deferred, Feed, Term, measured, normalized, written
from latent_assets.models.rescaling import Rescaled, RescaledConvolution, sample_pixels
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
        terms = [Term(_product(plain.conv_in, pixels.permute(0, 2, 3, 1)), bias=plain.conv_in.bias)]
        for step in self._steps:
            if isinstance(step, ResnetBlock2D):
                terms = self._residual(step, terms)
            elif isinstance(step, Attention):
                terms = self._attention(step, terms)
            else:
                terms = [_apply(step.conv, Deferred(terms), padding_after=1)]
        stream = measured(terms, self._stream_type)
        last = _apply(plain.conv_out, normalized(stream, plain.conv_norm_out))
        return written(Deferred([last]), Feed(self._stream_type)).permute(0, 3, 1, 2)

    def _residual(self, block: Any, terms: Terms) -> Terms:
        stream = measured(terms, self._stream_type)
        hidden = _apply(block.conv1, normalized(stream, block.norm1))
        branch = _apply(block.conv2, normalized(measured([hidden], self._stream_type), block.norm2))
        if block.conv_shortcut:
            return [branch, _apply(block.conv_shortcut, Deferred([stream.term]))]
        return [branch, stream.term]

    def _attention(self, block: Any, terms: Terms) -> Terms:
        stream = measured(terms, self._stream_type)
        features = normalized(stream, block.group_norm, silu=False)

        def project(layer: nn.Module) -> Tensor:
            projected = _apply(layer, features)
            return written(Deferred([projected]), Feed(projected.values.dtype))

        mixed = Term(attended(block, project).contiguous())
        return [_apply(block.to_out[0], Deferred([mixed])), stream.term]


def _apply(layer: Any, features: Deferred, padding_after: int = 0) -> Term:
    """Run a convolution or a linear layer, and leave its bias for the next kernel."""
    if not isinstance(layer, Rescaled):
        fed = written(features, Feed(layer.weight.dtype, padding=(0, padding_after)))
        return Term(_product(layer, fed), bias=layer.bias)
    feed, bias = Feed(torch.float16, layer.input_gain), layer.bias
    if isinstance(layer, RescaledConvolution):
        centre, padding = _centre_of(features), (layer.padding, layer.padding + padding_after)
        feed, bias = feed._replace(centre=centre, padding=padding), layer.bias_for(centre)
    return Term(_product(layer.core, written(features, feed)), layer.output_gain, bias)


def _centre_of(features: Deferred) -> Tensor:
    few = [term._replace(values=sample_pixels(term.values).contiguous()) for term in features.terms]
    return written(features._replace(terms=few), Feed(torch.float32)).mean((1, 2))


def _product(layer: Any, fed: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return functional.linear(fed, layer.weight)
    image = fed.permute(0, 3, 1, 2)
    image = functional.conv2d(image, layer.weight, None, layer.stride, layer.padding)
    return image.permute(0, 2, 3, 1).contiguous()
