"""This module does a 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4).

Each 6x6 patch is transformed into 36 values per channel. Each of the 36 gets its own matrix
multiplication over the channels, and the inverse transform gives a 4x4 output tile. Images are
processed in bands of rows that fit the CPU cache.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

TILE = 4
MIN_CHANNELS = 128
"""With fewer channels than this, the transforms cost all that is saved."""

_PATCH = TILE + 2
# Infinity is the sixth interpolation point. These five give less rounding error than the usual 0,
# 1, -1, 2 and -2.
_POINTS = (0, 1, -1, 1 / 2, -2)
_TILES_PER_THREAD = 256
_WIDEST_AT_FULL_BANDS = 256
"""A layer with more channels than this gets fewer tiles, so that a band still fits the cache."""
_POINTWISE = [0, 0], [1, 1], [1, 1], _PATCH**2  # These are padding, stride, dilation and groups.

Fill = Callable[[slice, slice, Tensor], object]
"""A fill function writes the input for some rows of some images to the tensor it is given."""


class WinogradConvolution:
    def __init__(self, layer: torch.nn.Conv2d) -> None:
        self._channels = layer.in_channels
        self._from_patch = _evaluation(_PATCH).inverse().T.float().contiguous()
        self._to_tile = torch.kron(_evaluation(TILE), _evaluation(TILE)).T.float().contiguous()
        self._weight = layer.weight
        self._kernels, self._tiles_packed_for = torch.empty(0), 0
        # The bias goes at the point (1, 1), which the output transform adds once to every pixel.
        bias = torch.zeros(_PATCH, _PATCH, layer.out_channels)
        bias[1, 1] = 0 if layer.bias is None else layer.bias
        self._bias = bias.flatten()

    @staticmethod
    def suits(layer: torch.nn.Conv2d) -> bool:
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        return (
            geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
            and layer.padding_mode == "zeros"
            and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
        )

    def __call__(self, fill: Fill, out: Tensor, adds: bool = False) -> None:
        """Write or add the result to `out`, (B, H, W, C)."""
        _, height, width, _ = out.shape
        for images, rows in _bands(out):
            target = out[images, rows]
            down, across = _whole_tiles(target.shape[1]), _whole_tiles(width)
            padded = out.new_empty(len(target), down + 2, across + 2, self._channels)
            first, last = max(rows.start - 1, 0), min(rows.stop + 1, height)
            top, bottom = first - rows.start + 1, last - rows.start + 1
            padded[:, :top] = padded[:, bottom:] = padded[:, :, :1] = padded[:, :, width + 1 :] = 0
            fill(images, slice(first, last), padded[:, top:bottom, 1 : width + 1])
            tiles = self._tiles(padded)
            if (down, across) == target.shape[1:3]:
                target = target.view(tiles.shape)
            else:
                tiles = tiles.reshape(len(target), down, across, -1)[:, : target.shape[1], :width]
            if adds:
                target += tiles
            else:
                target.copy_(tiles)

    def _tiles(self, padded: Tensor) -> Tensor:
        """Convolve (B, H + 2, W + 2, C) into tiles (B, H / 4, 4, W / 4, 4, C)."""
        images, _, width, _ = padded.shape
        values = self._transformed_patches(padded)
        products = self._products(values).view(len(values), _PATCH**2, -1)
        tiles = self._transform(self._to_tile, products)
        tiles = tiles.view(images, -1, width // TILE, TILE, TILE, tiles.shape[-1])
        return tiles.permute(0, 1, 4, 2, 3, 5)

    def _transformed_patches(self, padded: Tensor) -> Tensor:
        """Return (tiles, 36 C). Each strip of six rows is transformed down, and then across.

        Transforming each axis separately takes a third of the arithmetic. The output transform does
        not do this, because the extra copies would cancel the gain.
        """
        images, height, width, channels = padded.shape
        values = padded.new_empty(images, height // TILE, width // TILE, _PATCH, _PATCH * channels)
        # This buffer stays in the cache, and its layout lets patches overlap without a copy.
        columns = padded.new_empty(width, _PATCH, channels)
        patches = columns.flatten(1).unfold(0, _PATCH, TILE).mT
        for strips, rows_of_tiles in zip(padded.unfold(1, _PATCH, TILE).mT, values, strict=True):
            for strip, row_of_tiles in zip(strips, rows_of_tiles, strict=True):
                self._transform(self._from_patch, strip, out=columns)
                self._transform(self._from_patch, patches, out=row_of_tiles)
        return values.view(-1, _PATCH**2 * channels)

    def _products(self, values: Tensor) -> Tensor:
        """Multiply (tiles, 36 C) in one grouped 1x1 convolution, a third faster than `bmm`."""
        # oneDNN packs the kernels for one input shape, and may be fifty times slower on another.
        tiles = len(values)
        if tiles > self._tiles_packed_for:
            self._pack(tiles)
        elif tiles < self._tiles_packed_for:
            values = functional.pad(values, (0, 0, 0, self._tiles_packed_for - tiles))
        products: Tensor = torch.ops.mkldnn._convolution_pointwise(
            values.view(1, len(values), 1, -1).permute(0, 3, 1, 2),
            *(self._kernels, self._bias, *_POINTWISE, "none", [], ""),
        )
        return products.permute(0, 2, 3, 1).reshape(len(values), -1)[:tiles]

    def _pack(self, tiles: int) -> None:
        from_kernel = torch.kron(_evaluation(3), _evaluation(3)).float()
        kernels = from_kernel @ self._weight.mT.reshape(-1, 9).T
        self._kernels = torch.ops.mkldnn._reorder_convolution_weight(
            kernels.view(-1, self._channels, 1, 1),
            *_POINTWISE,
            [1, _PATCH**2 * self._channels, tiles, 1],
        )
        self._tiles_packed_for = tiles

    @staticmethod
    def _transform(matrix: Tensor, batch: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.bmm(matrix.expand(len(batch), -1, -1), batch, out=out)


def _evaluation(terms: int) -> Tensor:
    """Return the matrix that takes a polynomial's coefficients to its values at the points."""
    finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms)[-1:]])


def _bands(batch: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield bands that fit the cache: some rows of a large image, or several small images."""
    count, height = batch.shape[:2]
    down, width = map(_whole_tiles, batch.shape[1:3])
    tiles = _TILES_PER_THREAD // math.ceil(batch.shape[3] / _WIDEST_AT_FULL_BANDS)
    pixels = tiles * torch.get_num_threads() * TILE**2
    images = _even_step(count, pixels // (down * width))
    rows = _even_step(down // TILE, pixels // (width * TILE)) * TILE
    for image, row in product(range(0, count, images), range(0, height, rows)):
        yield slice(image, image + images), slice(row, min(row + rows, height))


def _whole_tiles(side: int) -> int:
    return side + -side % TILE


def _even_step(total: int, most: int) -> int:
    """Return the size that splits `total` most evenly into the fewest chunks of up to `most`."""
    return math.ceil(total / math.ceil(total / max(most, 1)))
