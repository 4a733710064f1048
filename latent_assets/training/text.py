"""A batch's text embeddings."""

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.store import Store

_FIELDS = ("text", "text_pooled")


class TextColumn:
    """One encoder's hidden states, and its pooled output if it has one."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._columns = {
            field: f"{field}/{name}" for field in _FIELDS if f"{field}/{name}" in store.columns
        }
        self._empty: dict[str, NDArray[np.floating]] = {}

    def of_row(self, row: int | None) -> dict[str, torch.Tensor]:
        """By the item's field. None stands for the empty caption."""
        if row is None:
            self._empty = self._empty or {
                f: self._store.read_empty(c) for f, c in self._columns.items()
            }
            arrays = {field: array.copy() for field, array in self._empty.items()}
        else:
            arrays = {field: self._store.read(c, [row])[0] for field, c in self._columns.items()}
        tensors = {field: torch.from_numpy(array) for field, array in arrays.items()}
        return tensors | {"text_mask": torch.ones(len(tensors["text"]), dtype=torch.bool)}
