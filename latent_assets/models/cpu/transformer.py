"""This module speeds up timm's transformer blocks on a CPU.

GELU, layer scale and residual additions are fused into oneDNN's matrix multiplications. Chunks of a
batch run in parallel on separate cores, since splitting each small multiplication across threads
would lose time to synchronisation.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from timm.layers.attention import Attention
from timm.layers.layer_scale import LayerScale
from timm.layers.mlp import Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from latent_assets.models.cpu.linear import packed


def faster_block(layer: Any) -> nn.Module | None:
    suits = (
        type(layer) is Block
        and type(layer.attn) is Attention
        and type(layer.mlp) is Mlp
        and type(layer.mlp.act) is nn.GELU
        and all(type(scale) in (LayerScale, nn.Identity) for scale in (layer.ls1, layer.ls2))
    )
    return _FusedBlock(layer) if suits else None


def blocks_side_by_side(layer: Any) -> nn.Module | None:
    suits = type(layer) is nn.Sequential and {type(block) for block in layer} == {_FusedBlock}
    return SideBySide(*layer) if suits else None


class _FusedBlock(nn.Module):
    """This block reuses the layers of `plain` and mutates them, so pass a copy."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = plain.norm1, plain.attn, plain.norm2
        self.hidden_norm = plain.mlp.norm
        self._after_attention = _scaled(plain.attn.proj, plain.ls1)
        self._widening = packed(plain.mlp.fc1.weight), plain.mlp.fc1.bias
        self._gelu = "gelu", (), plain.mlp.act.approximate
        self._narrowing = _scaled(plain.mlp.fc2, plain.ls2)
        self.attention.proj = nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        mixed = self.attention(self.norm1(tokens))
        tokens = linear.binary(mixed, tokens, *self._after_attention, "add")
        hidden = self.hidden_norm(linear(self.norm2(tokens), *self._widening, *self._gelu))
        output: Tensor = linear.binary(hidden, tokens, *self._narrowing, "add")
        return output


def _scaled(layer: Any, scale: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Return the weight and bias of a linear layer, with the layer scale after it folded in."""
    gains = scale(torch.ones(layer.out_features))
    return packed(layer.weight * gains[:, None]), None if layer.bias is None else layer.bias * gains


class SideBySide(nn.Sequential):
    """This module runs chunks of a batch in parallel threads, so no layer may mix samples."""

    def forward(self, batch: Tensor) -> Tensor:
        threads = torch.get_num_threads()
        parts = math.gcd(len(batch), threads)
        if parts == 1:
            return self._run(batch)
        try:
            return torch.cat([*_pool(parts, threads // parts).map(self._run, batch.chunk(parts))])
        finally:
            torch.set_num_threads(threads)  # The pool's threads have changed the default.

    @torch.inference_mode()
    def _run(self, part: Tensor) -> Tensor:
        output: Tensor = nn.Sequential.forward(self, part)  # type: ignore[no-untyped-call]
        return output


@cache
def _pool(parts: int, threads_each: int) -> ThreadPoolExecutor:
    def limit_threads() -> None:
        # This triggers torch's per-thread initialisation now, or it would overwrite our limit.
        torch.get_num_threads()
        torch.set_num_threads(threads_each)

    return ThreadPoolExecutor(parts, "model-part", limit_threads)
