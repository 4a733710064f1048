"""This module presents a column's rows, from all shards, as one array of one shape.

`Store.as_zarr` and `Store.to_xarray` both choose their columns and rows here. `zarr_arrays.py` and
`xarray_backend.py` then adapt the result to their libraries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from latent_assets import quantization
from latent_assets.conventions import in_view, split_view
from latent_assets.errors import StoreError, abridge, get_logger
from latent_assets.store.nodes import fill_value_of
from latent_assets.store.records import Column

if TYPE_CHECKING:
    from latent_assets.store.reader import Store

logger = get_logger(__name__)

RowsByShape = dict[tuple[int, ...], NDArray[np.int64]]


@dataclass(frozen=True)
class JoinedColumn:
    """A joined column reads like an array whose first axis is `sample`. It holds no values."""

    store: "Store"
    column: Column
    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    rows: NDArray[np.int64] | None
    """These are the store's rows that the array has, or None if the array has them all."""
    is_padded: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("float32" if self.column.dtype == quantization.DTYPE else self.column.dtype)

    @property
    def fill_value(self) -> float:
        """Return the value that pads a row. A missing row is never filled, but raises."""
        return fill_value_of(self.dtype)

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.column.conventions, "fingerprint": self.column.fingerprint}

    def read(self, samples: NDArray[np.int64]) -> NDArray[Any]:
        """Return the rows at these places along the first axis."""
        name, rows = self.column.name, samples if self.rows is None else self.rows[samples]
        if not self.is_padded:
            return self.store.read(name, rows)
        batch = np.full((len(rows), *self.shape[1:]), self.fill_value, self.dtype)
        places_by_shape: dict[tuple[int, ...], list[int]] = {}
        for place, row in enumerate(rows.tolist()):
            places_by_shape.setdefault(self.store.stored_shape(name, row), []).append(place)
        for places in places_by_shape.values():
            values = self.store.read(name, rows[places])
            corner: tuple[Any, ...] = places, *map(slice, values.shape[1:])
            batch[corner] = values
        return batch


class JoinedColumns:
    """This class chooses the columns and rows for the arguments that `Store.as_zarr` documents.

    Attributes:
        rows: The store's rows that have `shape`, or None if no shape was asked for.
        columns: The chosen columns, by name.
        left_out: The reason for leaving out each column whose rows differ in shape.
    """

    def __init__(
        self, store: "Store", columns: Sequence[str] | None, shape: Sequence[int] | None, pad: bool
    ) -> None:
        if isinstance(columns, str):
            columns = [columns]
        names = store.columns if columns is None else columns
        self._store = store
        self._shapes = {name: store.rows_by_shape(name) for name in names}
        self.rows = None if shape is None else self._keep_rows_of_shape(shape)
        self.columns: dict[str, JoinedColumn] = {}
        self.left_out: dict[str, str] = {}
        dimensions = _dimension_names(store.snapshot.columns)
        count = len(store if self.rows is None else self.rows)
        for name, shapes in self._shapes.items():
            if len(shapes) == 1 or pad:
                largest = count, *map(max, zip(*shapes, strict=True))
                self.columns[name] = JoinedColumn(
                    store, store.column(name), largest, dimensions[name], self.rows, len(shapes) > 1
                )
                continue
            self.left_out[name] = (
                f"The rows of {name} have {len(shapes):,} shapes, but an array has one. Pass "
                "pad=True to pad them to the largest, or shape=... to take the rows of one shape. "
                f"{self._describe_shapes(name)}"
            )
            # Captions nearly always differ in length, which should not keep users from the rest.
            if columns is not None or name == names[0]:
                raise StoreError(f"cannot join the shards of {store.path}. {self.left_out[name]}")
        if mixed := [name for name in self.columns if not pad and self._has_several_grids(name)]:
            logger.warning(
                "The rows of %s have one number of tokens, but on different grids, as a portrait "
                "and a landscape do. Ask `token_grid` for each row's grid before you reshape it.",
                abridge(mixed),
            )
        if self.left_out:
            logger.warning(
                "Columns whose rows differ in shape are left out: %s. Pass pad=True to pad them, "
                "or columns=[...] to name the columns that you want.",
                abridge(self.left_out),
            )

    def unpadded_sizes(self) -> dict[str, NDArray[np.int64]]:
        """Return each sample's own size along each dimension in which the samples differ."""
        sizes = {}
        for name, joined in self.columns.items():
            for axis, dimension in enumerate(joined.dimensions[1:]):
                if len({shape[axis] for shape in self._shapes[name]}) > 1:
                    size_of_row = np.zeros(len(self._store), np.int64)
                    for shape, rows in self._shapes[name].items():
                        size_of_row[rows] = shape[axis]
                    sizes[dimension] = size_of_row if self.rows is None else size_of_row[self.rows]
        return sizes

    def _keep_rows_of_shape(self, shape: Sequence[int]) -> NDArray[np.int64]:
        """Find the rows in the first column that has this shape, and forget all other rows."""
        wanted = tuple(shape) if np.iterable(shape) else None
        chosen = next((found[wanted] for found in self._shapes.values() if wanted in found), None)
        if chosen is None:
            known = " ".join(map(self._describe_shapes, self._shapes))
            raise StoreError(f"{self._store.path} has no rows of the shape {shape!r}. {known}")
        is_chosen = np.zeros(len(self._store), bool)
        is_chosen[chosen] = True
        for name, found in self._shapes.items():
            kept = {other: rows[is_chosen[rows]] for other, rows in found.items()}
            self._shapes[name] = {other: rows for other, rows in kept.items() if len(rows)}
        return chosen

    def _has_several_grids(self, name: str) -> bool:
        if not self._store.column(name).has_buckets:
            return False
        rows = range(len(self._store)) if self.rows is None else self.rows.tolist()
        grids = (self._store.token_grid(name, row) for row in rows)
        try:
            first = next(grids)
            return any(grid != first for grid in grids)
        except StoreError:  # The column has no grid. A damaged row raises when it is read.
            return False

    def _describe_shapes(self, name: str) -> str:
        column, shapes = self._store.column(name), self._shapes[name]
        counts = (f"{shape} in {len(rows):,} of the rows" for shape, rows in shapes.items())
        return f"As ({', '.join(column.dimensions)}), {name} has {abridge(counts)}."


def _dimension_names(columns: Sequence[Column]) -> dict[str, tuple[str, ...]]:
    """Name each column's axes, so that two unrelated axes never share a name.

    A plain name such as `channel` goes to the first column that has it. Later columns put their own
    name in front, as in `features/dinov2-vit-b/channel`. A mirrored column has the axes of its
    original, and a text's mask has those of the text.
    """
    owners: dict[str, str] = {}
    names = {}
    for column in columns:
        view, name = split_view(column.name)
        if column.conventions.get("mirrored"):
            name = name.replace("_flip", "", 1)
        if column.kind == "text_mask":
            name = name.replace("_mask", "", 1)
        original = in_view(view, name)
        axes = [
            axis if owners.setdefault(axis, original) == original else f"{original}/{axis}"
            for axis in column.dimensions
        ]
        names[column.name] = "sample", *axes
    return names
