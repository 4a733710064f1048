"""This module does a 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4).

Each 6x6 patch is transformed into 36 values per channel. Each of the 36 gets its own matrix
multiplication over the channels, and the inverse transform gives a 4x4 output tile. Images are
processed in bands of rows that fit the CPU cache.

A causal 3x3x3 convolution is the sum of three such convolutions, of a frame and of the two before
it. They share the transforms: each frame is transformed once, and so is the sum of the products.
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
    def __init__(self, layer: torch.nn.Conv2d | torch.nn.Conv3d) -> None:
        self._channels = layer.in_channels
        self._from_patch = _evaluation(_PATCH).inverse().T.float().contiguous()
        self._to_tile = torch.kron(_evaluation(TILE), _evaluation(TILE)).T.float().contiguous()
        # A tap is the 3x3 kernel for one frame. The last tap is for the current frame.
        self._taps = layer.weight.unbind(2) if layer.weight.ndim == 5 else (layer.weight,)
        self._kernels: dict[int, Tensor] = {}
        self._tiles_packed_for = 0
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

    def __call__(self, fill: Fill, out: Tensor, adds: bool = False, earlier: int = 0) -> None:
        """Write or add the result to `out`, (B, H, W, C).

        If `earlier` is not 0, `out` holds consecutive frames, and the input has that many more
        frames in front. Each frame is then convolved with those before it too.
        """
        count, height, width, _ = out.shape
        for images, rows in _bands(out, at_least=count if earlier else 1):
            target = out[images, rows]
            down, across = _whole_tiles(target.shape[1]), _whole_tiles(width)
            padded = out.new_empty(earlier + len(target), down + 2, across + 2, self._channels)
            first, last = max(rows.start - 1, 0), min(rows.stop + 1, height)
            top, bottom = first - rows.start + 1, last - rows.start + 1
            padded[:, :top] = padded[:, bottom:] = padded[:, :, :1] = padded[:, :, width + 1 :] = 0
            inputs = slice(images.start, images.stop + earlier)
            fill(inputs, slice(first, last), padded[:, top:bottom, 1 : width + 1])
            tiles = self._tiles(padded, earlier)
            if (down, across) == target.shape[1:3]:
                target = target.view(tiles.shape)
            else:
                tiles = tiles.reshape(len(target), down, across, -1)[:, : target.shape[1], :width]
            if adds:
                target += tiles
            else:
                target.copy_(tiles)

    def _tiles(self, padded: Tensor, earlier: int) -> Tensor:
        """Convolve (earlier + B, H + 2, W + 2, C) into tiles (B, H / 4, 4, W / 4, 4, C)."""
        images, _, width, _ = padded.shape
        products = self._products(self._transformed_patches(padded), earlier)
        tiles = self._transform(self._to_tile, products.view(len(products), _PATCH**2, -1))
        tiles = tiles.view(images - earlier, -1, width // TILE, TILE, TILE, tiles.shape[-1])
        return tiles.permute(0, 1, 4, 2, 3, 5)

    def _transformed_patches(self, padded: Tensor) -> Tensor:
        """Return (B, tiles, 36 C). Each strip of six rows is transformed down, and then across.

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
        return values.view(images, -1, _PATCH**2 * channels)

    def _products(self, values: Tensor, earlier: int) -> Tensor:
        """Multiply (B, tiles, 36 C) in grouped 1x1 convolutions, a third faster than `bmm`."""
        images, tiles_each, _ = values.shape
        tiles, values = (images - earlier) * tiles_each, values.flatten(0, 1)
        # oneDNN packs the kernels for one input shape, and may be fifty times slower on another.
        if tiles > self._tiles_packed_for:
            self._kernels, self._tiles_packed_for = {}, tiles
        elif tiles < self._tiles_packed_for:
            values = functional.pad(values, (0, 0, 0, self._tiles_packed_for - tiles))

        def operands(frames_back: int) -> tuple[Tensor, Tensor]:
            part = values[(earlier - frames_back) * tiles_each :][: self._tiles_packed_for]
            as_image = part.view(1, len(part), 1, -1).permute(0, 3, 1, 2)
            return as_image, self._packed_kernel(frames_back)

        mkldnn = torch.ops.mkldnn
        products: Tensor = mkldnn._convolution_pointwise(
            *operands(0), self._bias, *_POINTWISE, "none", [], ""
        )
        for frames_back in range(1, earlier + 1):
            mkldnn._convolution_pointwise_.binary(
                products, *operands(frames_back), None, *_POINTWISE, "add", None, None, [], None
            )
        return products.permute(0, 2, 3, 1).reshape(self._tiles_packed_for, -1)[:tiles]

    def _packed_kernel(self, frames_back: int) -> Tensor:
        if frames_back not in self._kernels:
            from_kernel = torch.kron(_evaluation(3), _evaluation(3)).float()
            kernels = from_kernel @ self._taps[-1 - frames_back].mT.reshape(-1, 9).T
            self._kernels[frames_back] = torch.ops.mkldnn._reorder_convolution_weight(
                kernels.view(-1, self._channels, 1, 1),
                *_POINTWISE,
                [1, _PATCH**2 * self._channels, self._tiles_packed_for, 1],
            )
        return self._kernels[frames_back]

    @staticmethod
    def _transform(matrix: Tensor, batch: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.bmm(matrix.expand(len(batch), -1, -1), batch, out=out)


def _evaluation(terms: int) -> Tensor:
    """Return the matrix that takes a polynomial's coefficients to its values at the points."""
    finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms)[-1:]])


def _bands(batch: Tensor, at_least: int) -> Iterator[tuple[slice, slice]]:
    """Yield bands that fit the cache: some rows of `at_least` large images, or more small ones."""
    count, height = batch.shape[:2]
    down, width = map(_whole_tiles, batch.shape[1:3])
    tiles = _TILES_PER_THREAD // math.ceil(batch.shape[3] / _WIDEST_AT_FULL_BANDS)
    pixels = tiles * torch.get_num_threads() * TILE**2
    images = _even_step(count, max(pixels // (down * width), at_least))
    rows = _even_step(down // TILE, pixels // (at_least * width * TILE)) * TILE
    for image, row in product(range(0, count, images), range(0, height, rows)):
        yield slice(image, image + images), slice(row, min(row + rows, height))


def _whole_tiles(side: int) -> int:
    return side + -side % TILE


def _even_step(total: int, most: int) -> int:
    """Return the size that splits `total` most evenly into the fewest chunks of up to `most`."""
    return math.ceil(total / math.ceil(total / max(most, 1)))
