"""This module replaces a VAE's attention with a cheaper kind, which changes the latents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import Attention as AttentionBlock
from torch.nn import functional

from latent_assets.recipe import Attention

WINDOW = 17
# An 8x8 tile of queries attends to 24x24 keys: twice a window's work, but in one dense matmul.
_TILE = 8


def set_attention(body: torch.nn.Module, attention: Attention) -> None:
    if attention == "full":
        return
    for block in body.modules():
        if isinstance(block, AttentionBlock):
            block.set_processor(_Processor(attention))  # type: ignore[arg-type]


def neighborhood_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """Let each position of (B, H, W, C) attend to a window, which slides inward at the borders.

    An axis that is shorter than the window is attended to whole.
    """
    _, height, width, _ = queries.shape
    rows, columns = _tiles(height, queries.device), _tiles(width, queries.device)
    bands = []
    for query_rows, key_rows, row_mask in zip(*rows, strict=True):
        mask = row_mask[None, :, None, :, None] & columns.mask[:, None, :, None, :]
        band = functional.scaled_dot_product_attention(
            _gather(queries, query_rows, columns.queries),
            _gather(keys, key_rows, columns.keys),
            _gather(values, key_rows, columns.keys),
            mask.flatten(3).flatten(1, 2).unsqueeze(0),
        )
        bands.append(torch.unflatten(band, 2, (_TILE, _TILE)).transpose(1, 2).flatten(2, 3))
    return torch.cat(bands, dim=1)[:, :height, :width]


class _Tiles(NamedTuple):
    """An axis is cut into tiles, the last of which is padded by repeating the last position."""

    queries: torch.Tensor
    """The queries' positions are (tiles, queries)."""
    keys: torch.Tensor
    """These positions (tiles, keys) are all that a tile's queries can reach."""
    mask: torch.Tensor
    """The mask (tiles, queries, keys) says whether a key is in a query's window."""


def _tiles(length: int, device: torch.device) -> _Tiles:
    window, span = min(WINDOW, length), min(WINDOW + _TILE - 1, length)
    padded = torch.arange(-(-length // _TILE) * _TILE, device=device)
    queries = padded.clamp(max=length - 1).view(-1, _TILE)
    starts = (queries - WINDOW // 2).clamp(0, length - window)
    keys = starts[:, :1].clamp(max=length - span) + torch.arange(span, device=device)
    offsets = keys[:, None, :] - starts[:, :, None]
    return _Tiles(queries, keys, (offsets >= 0) & (offsets < window))


def _gather(grid: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return one band of (B, H, W, C) as (B, tiles, positions, C)."""
    return grid[:, rows[None, :, None], columns[:, None, :]].flatten(2, 3)


def attended(block: Any, project: Callable[[torch.nn.Module], torch.Tensor]) -> torch.Tensor:
    """Compute a single-head block's attention, of the kind that `set_attention` chose.

    `project` applies one of the block's layers to its normalised input, and returns (B, H, W, C).
    """
    values = project(block.to_v)
    attention = block.processor.attention if isinstance(block.processor, _Processor) else "full"
    if attention == "none":
        return values
    mix = neighborhood_attention if attention == "neighborhood" else full_attention
    return mix(project(block.to_q), project(block.to_k), values)


def full_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Let each position of (B, H, W, C) attend to all positions."""
    q, k, v = (grid.flatten(1, 2).unsqueeze(1) for grid in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v).reshape(values.shape)


class _Processor:
    """This processor runs a VAE's single-head attention block with neighborhood or no attention."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention

    def __call__(
        self, block: Any, features: torch.Tensor, temb: None = None, **_: object
    ) -> torch.Tensor:
        # diffusers logs a warning on every call unless `temb` is taken by name.
        normalized = block.group_norm(features).permute(0, 2, 3, 1).contiguous()
        values = attended(block, lambda layer: layer(normalized))
        output: torch.Tensor = features + block.to_out[0](values).permute(0, 3, 1, 2)
        return output / float(block.rescale_output_factor)
