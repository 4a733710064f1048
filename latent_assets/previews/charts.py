"""Per-channel statistics as a picture, and the scaling that they suggest."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from latent_assets.conventions import Conventions
from latent_assets.previews.sheets import GAP, LINE, PAPER, write
from latent_assets.statistics import ChannelStats

_HEIGHT, _AXIS_WIDTH = 130, 44
_LONGEST_BAR = 30
_BAND, _MARK, _AXIS = (170, 190, 240), (45, 65, 170), (150, 150, 160)


class Scaling(NamedTuple):
    """For `(latents - shift) * scale`."""

    suggested_scale: float | None
    suggested_shift: float
    model_scale: float | None
    model_shift: float | None
    """Both are None if the model has them for each channel."""

    def describe(self) -> str:
        scale, shift, own_scale, own_shift = ("none" if n is None else f"{n:.5g}" for n in self)
        return f"scale {scale} (model: {own_scale}), shift {shift} (model: {own_shift})"


def suggested_scaling(latents: ChannelStats, conventions: Conventions) -> Scaling:
    """One scale and shift, which give all channels together a mean of 0 and a std of 1."""
    mean, std = latents.pooled
    scale, shift = conventions["scaling_factor"], float(conventions["shift_factor"] or 0)
    own = (None, None) if conventions["latents_mean"] else (scale, shift)
    return Scaling(1 / std if std else None, mean, *own)


def statistics_chart(title: str, stats: ChannelStats, width: int) -> Image.Image:
    """A mark at each channel's mean, in a bar of one std to either side."""
    chart = Image.new("RGB", (width, _HEIGHT), PAPER)
    write(chart, (GAP, 0), f"{title}: mean and std of {len(stats.mean)} channels", width)
    draw = ImageDraw.Draw(chart)
    low, high = min((stats.mean - stats.std).min(), 0), max((stats.mean + stats.std).max(), 0)

    def height_of(value: float) -> float:
        return float(np.interp(value, [low, high], [_HEIGHT - LINE // 2, LINE + LINE // 2]))

    step = (width - _AXIS_WIDTH - GAP) / len(stats.mean)
    for channel, (mean, std) in enumerate(zip(stats.mean, stats.std, strict=True)):
        left, right = (_AXIS_WIDTH + (channel + edge) * step for edge in (0.15, 0.85))
        draw.rectangle((left, height_of(mean + std), right, height_of(mean - std)), _BAND)
        draw.rectangle((left, height_of(mean) - 1, right, height_of(mean) + 1), _MARK)
    draw.line((_AXIS_WIDTH, height_of(0), width - GAP, height_of(0)), _AXIS)
    for value in (low, high):
        write(chart, (GAP, round(height_of(value)) - LINE // 2), f"{value:.3g}", width)
    return chart


def histogram(buckets: dict[str, int]) -> list[tuple[str, int, str]]:
    """Each bucket with its count and a bar of text, from the tallest to the widest."""

    def aspect(bucket: str) -> tuple[float, int]:
        width, height = map(int, bucket.split("x"))
        return width / height, width

    per_block = max(buckets.values(), default=1) / _LONGEST_BAR
    return [
        (b, buckets[b], "█" * math.ceil(buckets[b] / per_block))
        for b in sorted(buckets, key=aspect)
    ]
