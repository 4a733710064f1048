"""The formats `safetensors` and `webdataset` both divide rows into files, and describe them alike.

Their own trainers know labels and squares only. Captions, text embeddings and buckets go where
those trainers do not look, and a store without them gives exactly the files that they expect.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.formats.contract import Extra, Rows

EXTRAS: tuple[Extra, ...] = ("buckets", "captions", "further captions")


def has_descriptions(rows: Rows) -> bool:
    return rows.has_buckets or "captions" in rows.extras


def labels_if_any(rows: Rows) -> NDArray[np.int64] | None:
    """Return the labels. Only a store with captions or buckets may do without all of them."""
    if has_descriptions(rows) and not rows.has_labels:
        return None
    return rows.required_labels()


def text_columns(rows: Rows) -> list[str]:
    return [column.name for column in rows.store.snapshot.columns if column.is_of_captions]


def embedded_captions(rows: Rows, row: int) -> range:
    """Return the numbers of a row's embeddings. Without a caption, it has that of the empty one."""
    return range(max(len(rows.captions[row]), 1))


def describe(rows: Rows, row: int) -> dict[str, Any]:
    """Return a row's key, its captions and, as in the loader's batches, its sizes."""
    description: dict[str, Any] = {"key": rows.keys[row], "captions": rows.captions[row]}
    if rows.has_buckets:
        box = rows.crop_box(row)
        description["original_size"] = box.original_height, box.original_width
        description["crop_top_left"] = box.top, box.left
        description["target_size"] = box.height, box.width
    return description
