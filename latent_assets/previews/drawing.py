"""This module draws contact sheets of examples, with their partners, frames and feature maps."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from latent_assets.errors import counted
from latent_assets.previews.examples import Example, Pixels
from latent_assets.previews.text import (
    BACKGROUND,
    LINE_HEIGHT,
    MARGIN,
    fit_path,
    stack,
    wrap,
    write,
)
from latent_assets.token_grids import Grid

_ABSENT = "#e1e1e6"
_MAX_LINES, _MAX_CHARACTERS = 3, 500
_COLUMNS_FOR_A_HEADING = 3
_PCA_DIRECTIONS, _PCA_ITERATIONS = 12, 6


class _Cell(NamedTuple):
    pixels: Pixels | None
    label: str = ""
    """The label stands above the picture, and may run on over cells that have none."""
    fills_the_cell: bool = False


def contact_sheet(examples: Sequence[Example], side: int, *, numbered: bool = False) -> Image.Image:
    """Draw each example as a column of its input, its reconstruction, its partners and its maps.

    A video clip is drawn as strips of frames, below the clip before it. Each picture is `side`
    pixels wide. An example is headed by its key and followed by its caption. With `numbered`, it
    has only its number from 1, for a caller that lists the keys and the captions as text.
    """
    numbers = [str(number) for number in range(1, len(examples) + 1)]
    if examples[0].clip_frames:
        clips = zip(examples, numbers, strict=True)
        return stack([_strips(clip, side, number if numbered else None) for clip, number in clips])
    width = _width_of(len(examples), side)
    rows = [_row(cells, side, side, width) for cells in filter(_has_a_picture, _rows(examples))]
    if numbered:
        return stack([_text_columns([[number] for number in numbers], side), *rows])
    # The margin keeps two long texts from reading as one.
    room = side - 2 * MARGIN
    keys = [fit_path(example.key, room, _MAX_LINES) for example in examples]
    tallest = max(map(len, keys))
    keys = [[""] * (tallest - len(lines)) + lines for lines in keys]
    captions = [_caption_lines(example, room) for example in examples]
    return stack([_text_columns(keys, side), *rows, _text_columns(captions, side)])


def _rows(examples: Sequence[Example]) -> Iterator[list[_Cell]]:
    yield from _input_and_decoded("input", examples)
    for name in examples[0].controls:
        yield from _input_and_decoded(name, [example.controls[name] for example in examples])
    yield _titled("mask, where white trains", [_Cell(example.mask) for example in examples])
    yield _titled("input times mask", [_Cell(_masked(example)) for example in examples])
    for name in examples[0].features:
        maps = [_Cell(pca_map(e.features[name], e.grids.get(name))) for e in examples]
        yield _titled(f"{name}, PCA", maps)


def _input_and_decoded(title: str, examples: Sequence[Example]) -> Iterator[list[_Cell]]:
    yield _titled(title, [_Cell(e.original, "", e.is_sound) for e in examples])
    yield [_Cell(e.reconstruction, _decoded_label(e), e.is_sound) for e in examples]


def _strips(example: Example, side: int, number: str | None) -> Image.Image:
    """Draw a clip's frames from left to right, with the decoded ones below their inputs."""
    whole = [_Cell(pixels, f"frame {n}") for n, pixels in example.whole_frames.items()]
    compared = "frame"
    if example.original is not None and example.reconstruction is not None:
        is_cut = example.original.shape != example.reconstruction.shape
        compared = "middle of frame" if is_cut else "frame"
    rows = [
        whole,
        [_Cell(frame.original, f"{compared} {n}") for n, frame in example.strip.items()],
        [_Cell(frame.reconstruction, _decoded_label(frame)) for frame in example.strip.values()],
    ]
    for name, tokens in example.features.items():
        rows.append([_Cell(pca_map(tokens, example.grids.get(name)), f"{name} of frame 0, PCA")])
    width = _width_of(max(_COLUMNS_FOR_A_HEADING, *map(len, rows)), side)
    room = width - 2 * MARGIN
    heading = f"{number or example.key}: {counted(example.clip_frames or 0, 'frame')}"
    if example.psnr is not None:
        heading += f", {example.psnr:.1f} dB"
    parts = [_text_columns([fit_path(heading, room, _MAX_LINES)], room)]
    for cells in filter(_has_a_picture, rows):
        # Most frames are wide, so square cells would leave much of the strip empty.
        down, across, _ = next(cell.pixels.shape for cell in cells if cell.pixels is not None)
        parts.append(_row(cells, side, min(math.ceil(side * down / across), side), width))
    if not number:
        parts.append(_text_columns([_caption_lines(example, room)], room))
        parts.append(_text_columns([[""]], room))  # An empty line ends the clip.
    return stack(parts)


def _row(cells: Sequence[_Cell], side: int, height: int, width: int) -> Image.Image:
    """Draw cells of `side` by `height` pixels below their labels, in a picture of this width."""
    row = Image.new("RGB", (width, LINE_HEIGHT + height + MARGIN), BACKGROUND)
    room = side if any(cell.label for cell in cells[1:]) else width - 2 * MARGIN
    for column, (pixels, label, fills_the_cell) in enumerate(cells):
        left = _width_of(column, side)
        write(row, left, 0, fit_path(label, room))
        row.paste(_fitted(pixels, (side, height), fills_the_cell), (left, LINE_HEIGHT))
    return row


def _width_of(columns: int, side: int) -> int:
    return MARGIN + columns * (side + MARGIN)


def _has_a_picture(cells: Sequence[_Cell]) -> bool:
    return any(cell.pixels is not None for cell in cells)


def _text_columns(columns: Sequence[Sequence[str]], side: int) -> Image.Image:
    """Write each column's lines where `_row` puts that column's pictures."""
    size = _width_of(len(columns), side), LINE_HEIGHT * max(map(len, columns))
    image = Image.new("RGB", size, BACKGROUND)
    for number, lines in enumerate(columns):
        write(image, _width_of(number, side), 0, lines)
    return image


def _caption_lines(example: Example, width: int) -> list[str]:
    if not example.captions:
        return []
    lines = wrap(example.caption_line[:_MAX_CHARACTERS], width)
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 1 :] = [f"{lines[_MAX_LINES - 1][:-2]}…"]
    return lines


def _titled(title: str, row: list[_Cell]) -> list[_Cell]:
    return [row[0]._replace(label=title), *row[1:]]


def _decoded_label(example: Example) -> str:
    return "decoded" if example.psnr is None else f"decoded, {example.psnr:.1f} dB"


def _masked(example: Example) -> Pixels | None:
    if example.mask is None or example.original is None:
        return None
    return np.asarray(example.original * (example.mask / 255), np.uint8)


def pca_map(features: NDArray[Any], grid: Grid | None = None) -> Pixels:
    """Colour one image's (tokens, channels) by their first three principal components.

    The PCA is fitted per image, as a joint fit would mostly give each image one flat colour.
    Without a `grid`, the patches are taken to form a square.
    """
    rows, columns = grid or (math.isqrt(len(features)),) * 2
    # Tokens that belong to no patch, such as a class token, usually come first.
    tokens = features[-rows * columns :].astype(np.float32)
    tokens -= tokens.mean(0)
    # Use a randomised SVD, since a full one would take a second for a large image.
    basis = np.random.default_rng(0).standard_normal((tokens.shape[1], _PCA_DIRECTIONS), "f4")
    for _ in range(_PCA_ITERATIONS):
        basis, _ = np.linalg.qr(tokens.T @ (tokens @ basis))
    scores = np.linalg.svd(tokens @ basis, full_matrices=False).U[:, :3]
    scores = np.pad(scores, [(0, 0), (0, 3 - scores.shape[1])])
    low, high = np.percentile(scores, [1, 99], axis=0)
    colours = ((scores - low) / np.maximum(high - low, 1e-12)).clip(0, 1) * 255
    return np.asarray(colours.round(), np.uint8).reshape(rows, columns, 3)


def _fitted(pixels: Pixels | None, size: tuple[int, int], fills_the_cell: bool) -> Image.Image:
    if pixels is None:
        return Image.new("RGB", size, _ABSENT)
    is_coarse = len(pixels) * 2 <= size[1]
    resample = Image.Resampling.NEAREST if is_coarse else Image.Resampling.LANCZOS
    if fills_the_cell:
        return Image.fromarray(pixels).resize(size, resample)
    return ImageOps.pad(Image.fromarray(pixels), size, resample, BACKGROUND)
