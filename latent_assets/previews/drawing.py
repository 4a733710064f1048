"""This module draws contact sheets of examples, maps of patch tokens and charts of statistics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from latent_assets.errors import printable
from latent_assets.previews.examples import Example, Pixels
from latent_assets.statistics import ChannelStats

BACKGROUND, _TEXT, _ABSENT = (255, 255, 255), (35, 35, 45), (225, 225, 230)
_BAND, _MARK, _AXIS = (170, 190, 240), (45, 65, 170), (150, 150, 160)
_LINE, _GAP = 18, 4
_CHART_HEIGHT, _AXIS_WIDTH = 130, 44
_LONGEST_BAR = 30
_PCA_DIRECTIONS, _PCA_ITERATIONS = 12, 6


def contact_sheet(examples: Sequence[Example], side: int) -> Image.Image:
    """Draw each example as a column of its input, its reconstruction and its feature maps."""
    rows: dict[str, Sequence[Pixels | None]] = {
        "input": [example.original for example in examples],
        "reconstruction": [example.reconstruction for example in examples],
    }
    for name in examples[0].features:
        rows[f"{name}, PCA"] = [pca_map(example.features[name]) for example in examples]
    rows = {title: row for title, row in rows.items() if any(cell is not None for cell in row)}

    step = side + _GAP
    size = _GAP + len(examples) * step, _LINE + len(rows) * (_LINE + step)
    sheet = Image.new("RGB", size, BACKGROUND)
    for column, example in enumerate(examples):
        left = _GAP + column * step
        _write(sheet, left, 0, example.key, side)
        for number, (title, row) in enumerate(rows.items()):
            top = _LINE + number * (_LINE + step)
            if title == "reconstruction":
                text = f"decoded, {example.psnr:.1f} dB" if example.psnr else "decoded"
                _write(sheet, left, top, text, side)
            elif column == 0:
                _write(sheet, left, top, title, sheet.width - 2 * _GAP)
            sheet.paste(_cell(row[column], side, example.is_sound), (left, top + _LINE))
    return sheet


def pca_map(features: NDArray[Any]) -> Pixels:
    """Colour one image's (tokens, channels) by their first three principal components.

    The PCA is fitted per image, as a joint fit would mostly give each image one flat colour.
    """
    side = math.isqrt(len(features))
    # Tokens that belong to no patch, such as a class token, usually come first.
    tokens = features[-side * side :].astype(np.float32)
    tokens -= tokens.mean(0)
    # Use a randomised SVD, since a full one would take a second for a large image.
    basis = np.random.default_rng(0).standard_normal((tokens.shape[1], _PCA_DIRECTIONS), "f4")
    for _ in range(_PCA_ITERATIONS):
        basis, _ = np.linalg.qr(tokens.T @ (tokens @ basis))
    scores = np.linalg.svd(tokens @ basis, full_matrices=False).U[:, :3]
    scores = np.pad(scores, [(0, 0), (0, 3 - scores.shape[1])])
    low, high = np.percentile(scores, [1, 99], axis=0)
    colours = ((scores - low) / np.maximum(high - low, 1e-12)).clip(0, 1) * 255
    return np.asarray(colours.round(), np.uint8).reshape(side, side, 3)


def statistics_chart(title: str, stats: ChannelStats, width: int) -> Image.Image:
    """Draw a mark at each channel's mean, in a bar of one standard deviation to either side."""
    chart, count = Image.new("RGB", (width, _CHART_HEIGHT), BACKGROUND), len(stats.mean)
    channels = "all values" if count == 1 else f"{count} channels"
    _write(chart, _GAP, 0, f"{title}: mean and std of {channels}", width)
    draw = ImageDraw.Draw(chart)
    low, high = min((stats.mean - stats.std).min(), 0), max((stats.mean + stats.std).max(), 0)

    def height_of(value: float) -> float:
        return float(np.interp(value, [low, high], [chart.height - _LINE // 2, _LINE + _LINE // 2]))

    step = (width - _AXIS_WIDTH - _GAP) / count
    for channel, (mean, std) in enumerate(zip(stats.mean, stats.std, strict=True)):
        left, right = (_AXIS_WIDTH + (channel + edge) * step for edge in (0.15, 0.85))
        draw.rectangle((left, height_of(mean + std), right, height_of(mean - std)), _BAND)
        draw.rectangle((left, height_of(mean) - 1, right, height_of(mean) + 1), _MARK)
    draw.line((_AXIS_WIDTH, height_of(0), width - _GAP, height_of(0)), _AXIS)
    for value in (low, high):
        _write(chart, _GAP, round(height_of(value)) - _LINE // 2, f"{value:.3g}", width)
    return chart


def histogram(buckets: dict[str, int]) -> list[tuple[str, int, str]]:
    """Return each bucket with its count and a bar of text, from the tallest shape to the widest."""

    def aspect(bucket: str) -> tuple[float, int]:
        width, height = map(int, bucket.split("x"))
        return width / height, width

    per_block = max(buckets.values(), default=1) / _LONGEST_BAR
    in_order = sorted(buckets, key=aspect)
    return [(name, buckets[name], "█" * math.ceil(buckets[name] / per_block)) for name in in_order]


def banner(text: str, width: int) -> Image.Image:
    image = Image.new("RGB", (width, 2 * _LINE), BACKGROUND)
    _write(image, _GAP, _LINE // 2, text, width)
    return image


def _write(image: Image.Image, left: int, top: int, text: str, width: int) -> None:
    """Write one line of text, and cut off its start if it is too long."""
    font, shown = ImageFont.load_default(12), printable(text[-200:])
    while len(shown) > 2 and font.getlength(shown) > width:
        shown = f"…{shown[2:]}"
    ImageDraw.Draw(image).text((left, top + 2), shown, _TEXT, font)


def _cell(pixels: Pixels | None, side: int, fills_the_square: bool) -> Image.Image:
    if pixels is None:
        return Image.new("RGB", (side, side), _ABSENT)
    is_coarse = len(pixels) * 2 <= side
    resample = Image.Resampling.NEAREST if is_coarse else Image.Resampling.LANCZOS
    if fills_the_square:
        return Image.fromarray(pixels).resize((side, side), resample)
    return ImageOps.pad(Image.fromarray(pixels), (side, side), resample, BACKGROUND)
