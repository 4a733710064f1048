"""This module formats numbers, tables, pictures and users' text as Dagster's metadata."""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from typing import Any

import dagster as dg
from PIL import Image

from latent_assets.errors import abridge, counted, printable

Metadata = dict[str, Any]

MAX_ROWS_SHOWN = 20
_MAX_CHARACTERS_SHOWN = 300
# A picture's bytes live in the event log, so a sheet of many pictures gets a lower quality.
_USUAL_PICTURE_BYTES, _JPEG_QUALITIES = 29_000, (80, 65, 50)
# Markdown leaves an underscore within a word alone, and makes a link of a bare address.
_MARKUP = re.compile(r"[\\`*\[<&~|$@]|\b_|_\b|https?:|www\.", re.ASCII | re.IGNORECASE)


def rounded(number: float) -> float:
    """Round to five significant digits, which is how models state their scales."""
    return float(f"{number:.5g}")


def table(
    columns: Sequence[str],
    rows: Iterable[Iterable[Any]],
    total: int | None = None,
    max_rows: int = MAX_ROWS_SHOWN,
) -> dg.TableMetadataValue:
    """Return a table, which shows the user's text as it is, where Markdown would interpret it.

    A last row says how many rows are left out. `total` is needed if `rows` is only their start.
    """
    rows = iter(rows)
    shown = [list(map(_cell, row)) for row in islice(rows, max_rows)]
    left_out = sum(1 for _ in rows) if total is None else total - len(shown)
    if left_out:
        shown.append([f"… and {left_out:,} more", *[""] * (len(columns) - 1)])
    records = [dg.TableRecord(dict(zip(columns, row, strict=True))) for row in shown]
    return dg.MetadataValue.table(records)


def picture(image: Image.Image, title: str, kind: str, key: str = "") -> dg.MarkdownMetadataValue:
    """Embed an image above its title and its key, both of which are Markdown."""
    if kind == "png":  # A chart has few colours, so a palette halves its size and loses nothing.
        image = image.quantize()
    for quality in _JPEG_QUALITIES:
        image.save(buffer := io.BytesIO(), kind, quality=quality)
        if kind == "png" or buffer.tell() <= _USUAL_PICTURE_BYTES:
            break
    data = base64.b64encode(buffer.getvalue()).decode()
    return dg.MetadataValue.md(f"![{title}](data:image/{kind};base64,{data})\n\n{title}\n\n{key}")


def code(text: str) -> str:
    """Return a Markdown code span, within which none of the user's text is interpreted."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def as_text(text: str) -> str:
    """Return Markdown that shows the text as it is, in a code span only if it needs one."""
    text = printable(text)
    return code(text) if _MARKUP.search(text) else text


def shard_ranges(shards: Iterable[str]) -> str:
    """Name shards briefly, as in `00000 to 00029, 00031`."""
    ranges = []
    for _, pairs in groupby(enumerate(sorted(shards, key=int)), lambda n: int(n[1]) - n[0]):
        run = [shard for _, shard in pairs]
        ranges += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return abridge(ranges, 10)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return rounded(value)
    if not isinstance(value, str):
        return value
    if (left_out := len(value) - _MAX_CHARACTERS_SHOWN) > 0:
        value = f"{value[:_MAX_CHARACTERS_SHOWN]}… ({counted(left_out, 'more character')})"
    return printable(value)
