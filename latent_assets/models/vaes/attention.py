"""Cheaper stand-ins for a VAE's attention over all positions. Both change the latents."""

from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import Attention as AttentionBlock
from torch.nn import functional

from latent_assets.recipe import Attention

WINDOW = 17
# A tile of 8x8 queries reaches 24x24 keys: twice those in a window, but in one dense product.
_TILE = 8


def set_attention(body: torch.nn.Module, attention: Attention) -> None:
    if attention == "full":
        return
    for block in body.modules():
        if isinstance(block, AttentionBlock):
            block.set_processor(_Processor(attends=attention == "neighborhood"))  # type: ignore[arg-type]


def neighborhood_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """Each position of (B, H, W, C) attends to a window, which slides inward at the borders.

    An axis that is shorter than the window is attended to whole.
    """
    _, height, width, _ = queries.shape
    rows, columns = _tiles(height, queries.device), _tiles(width, queries.device)
    bands = []
    for query_rows, key_rows, row_mask in zip(*rows, strict=True):
        mask = row_mask[None, :, None, :, None] & columns.mask[:, None, :, None, :]
        attended = functional.scaled_dot_product_attention(
            _gather(queries, query_rows, columns.queries),
            _gather(keys, key_rows, columns.keys),
            _gather(values, key_rows, columns.keys),
            mask.flatten(3).flatten(1, 2).unsqueeze(0),
        )
        bands.append(torch.unflatten(attended, 2, (_TILE, _TILE)).transpose(1, 2).flatten(2, 3))
    return torch.cat(bands, dim=1)[:, :height, :width]


class _Tiles(NamedTuple):
    """An axis cut into tiles. The last is filled up by repeating the last position."""

    queries: torch.Tensor
    """(tiles, queries): positions."""
    keys: torch.Tensor
    """(tiles, keys): the positions that any of a tile's queries can reach."""
    mask: torch.Tensor
    """(tiles, queries, keys): whether the key is in the query's window."""


def _tiles(length: int, device: torch.device) -> _Tiles:
    window, span = min(WINDOW, length), min(WINDOW + _TILE - 1, length)
    padded = torch.arange(-(-length // _TILE) * _TILE, device=device)
    queries = padded.clamp(max=length - 1).view(-1, _TILE)
    starts = (queries - WINDOW // 2).clamp(0, length - window)
    keys = starts[:, :1].clamp(max=length - span) + torch.arange(span, device=device)
    offsets = keys[:, None, :] - starts[:, :, None]
    return _Tiles(queries, keys, (offsets >= 0) & (offsets < window))


def _gather(grid: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """One band of (B, H, W, C) as (B, tiles, positions, C)."""
    return grid[:, rows[None, :, None], columns[:, None, :]].flatten(2, 3)


class _Processor:
    """A VAE's attention block, which has one head, with another way to mix its values."""

    def __init__(self, attends: bool) -> None:
        self._attends = attends

    def __call__(
        self, block: Any, features: torch.Tensor, temb: None = None, **_: object
    ) -> torch.Tensor:
        # diffusers logs a warning on every call unless `temb` is taken by name.
        normalized = block.group_norm(features).permute(0, 2, 3, 1).contiguous()
        values = block.to_v(normalized)
        if self._attends:
            values = neighborhood_attention(block.to_q(normalized), block.to_k(normalized), values)
        output: torch.Tensor = features + block.to_out[0](values).permute(0, 3, 1, 2)
        return output / float(block.rescale_output_factor)
