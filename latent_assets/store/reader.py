"""`Store` reads the rows of a published snapshot, for trainers and exports.

This module has the methods that read a column's values. The base classes, in `published.py` and
`samples.py`, describe the snapshot and its samples.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from latent_assets import quantization
from latent_assets.conventions import MAIN_VIEW, split_view
from latent_assets.errors import MissingExtraError, StoreError, abridge, suggest
from latent_assets.store.cached_s3 import CachedArrayReader, CachedS3Files
from latent_assets.store.direct import DirectReader
from latent_assets.store.joined import JoinedColumns, RowsByShape
from latent_assets.store.ledger import Ledger
from latent_assets.store.local_files import LocalFiles
from latent_assets.store.published import Rows
from latent_assets.store.records import Snapshot
from latent_assets.store.rows import ArrayReader, ShardRows
from latent_assets.store.samples import SampleReader
from latent_assets.token_grids import Grid, stored_grid

if TYPE_CHECKING:
    import xarray
    import zarr


class Store(SampleReader):
    """A `Store` reads one snapshot, which stays the same while runs publish later ones.

    `open_store` returns one. Rows count from 0, or from the end if they are negative. A row outside
    the store raises `IndexError`, an unknown column `StoreError`, and missing or damaged data
    `DamagedStoreError`. A store may be shared by threads, and pickled for other processes.

    Args:
        ledger: The ledger of the store.
        version: The number of the snapshot.
        snapshot: That snapshot's record, if it has been read already.
        view: The name of the only view to show, as `Store.view` passes it.

    Example:
        >>> store = open_store("train.zarr")
        >>> store.keys[3], store.read("moments", [3, 0]).shape
        ('3.png', (2, 8, 4, 4))
    """

    def __init__(
        self,
        ledger: Ledger,
        version: int,
        snapshot: Snapshot | None = None,
        view: str | None = None,
    ) -> None:
        super().__init__(ledger, version, snapshot or ledger.read_snapshot(version), view)
        self._rows: dict[tuple[str, int], ShardRows] = {}

    def __repr__(self) -> str:
        contents = f"{len(self):,} samples, columns {abridge(self.columns)}"
        view = f", view {self._view}" if self._view else ""
        return f"<Store {str(self.path)!r}: snapshot {self.version}{view}, {contents}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The whole snapshot is pickled, since the store may be replaced before it is unpickled.
        return _reopen, (self.path, self.version, self._published, self._cached_files, self._view)

    def view(self, name: str | None) -> "Store":
        """Return one view as the store that a recipe with that view as its `image` would make.

        The view's columns and statistics have their plain names there, such as `moments` for
        `views/large/moments`. The rows and the text columns are the same in every view.

        Args:
            name: One of `views`, or None for the recipe's own `image`.

        Raises:
            StoreError: The snapshot has no such view.

        Example:
            >>> store.view(None).read("moments", [0]).shape
            (1, 8, 4, 4)
        """
        view = MAIN_VIEW if name is None else str(name)
        known = self._published.recipe.get("views", ())
        if view != MAIN_VIEW and view not in known:
            hint = suggest(view, known) if known else "Add it to the recipe's `views`, and run it."
            raise StoreError(f"{self.path} has no view {view!r}. {hint}")
        return Store(self._ledger, self.version, self._published, view)

    def read(self, column: str, rows: Rows) -> NDArray[Any]:
        """Return rows stacked along a new first axis, as stored, except that int8 becomes float32.

        Args:
            column: The column's name.
            rows: The rows, in any order. Rows of different shapes raise `StoreError`.

        Example:
            >>> mean, log_variance = np.split(store.read("moments", [3, 0]), 2, axis=1)
        """
        indices = self.checked(rows)
        shape = self.stored_shape(column, int(indices[0]) if len(indices) else 0)
        batch = np.empty((len(indices), *shape), self.column(column).dtype)
        self._fill(column, indices, batch, None)
        return quantization.as_values(batch)

    def read_into(self, column: str, rows: Rows, out: NDArray[Any], at: Rows | None = None) -> None:
        """Read rows exactly as they are stored, into the preallocated array `out`.

        Args:
            column: The column's name.
            rows: The rows, in any order.
            out: A contiguous array of the column's type, (N, *shape of a row).
            at: Each row's place along the first axis of `out`. The default fills `out` in order.

        Example:
            >>> store.read_into("moments", [3, 0], np.empty((5, 8, 4, 4), "float16"), at=[0, 4])
        """
        indices, dtype = self.checked(rows), self.column(column).dtype
        positions = None if at is None else np.asarray(at).tolist()
        if out.dtype != dtype or not out.flags.c_contiguous:
            raise ValueError(f"out must be a contiguous array of {dtype}")
        if (places := len(out if positions is None else positions)) != len(indices):
            raise ValueError(f"there are {len(indices)} rows, but {places} places for them")
        self._fill(column, indices, out, positions)

    def read_window(self, column: str, row: int, start: int, stop: int) -> NDArray[Any]:
        """Return a part of one sequence, reading only the chunks that hold that part.

        Args:
            column: The name of a column of sequences, such as audio moments.
            row: The row.
            start: The first step.
            stop: The step after the last. A window beyond the sequence raises `IndexError`.

        Example:
            >>> store.read_window("text/t5", 0, start=1, stop=3).shape
            (2, 512)
        """
        axis = self.column(column).sequence_axis
        length = 0 if axis is None else self.stored_shape(column, row)[axis]
        if not 0 <= start < stop <= length:
            raise IndexError(f"row {row} of {column} has {length} steps, not {start} to {stop}")
        return self._read_row(column, row, range(start, stop))

    def read_text(self, column: str, row: int, caption: int = 0) -> NDArray[Any]:
        """Return the embedding of one of a row's captions. `read` gives those of the first ones.

        Args:
            column: The name of a text column, such as `text/t5` or `text_pooled/clip`.
            row: The row.
            caption: The caption's place in `captions_of(row)`. Any other raises `IndexError`.

        Example:
            >>> store.read_text("text/t5", 3, caption=0).shape[1]
            512
        """
        if not self.column(column).is_of_captions:
            raise StoreError(f"{column} holds no text embeddings. Use `read` for its rows.")
        values = self._read_in_shard(column, *self._text_row(row, caption))
        # A row within one chunk is a read-only view of it, while a longer one is already a copy.
        return values if values.flags.writeable else values.copy()

    def read_empty(self, column: str) -> NDArray[Any]:
        """Return the empty caption's embedding in the text column `column`, such as `text/t5`."""
        if not self.column(column).is_of_captions:
            raise StoreError(f"{column} holds no text embeddings, so it has no empty caption.")
        shard, _ = self._locate(0)
        return self._read_in_shard(column, shard, self.snapshot.shards[shard].rows).copy()

    def stored_shape(self, column: str, row: int) -> tuple[int, ...]:
        """Return the shape in which `column` stores `row`, without reading the values."""
        shard, row = self._locate(row)
        return self._shard_rows(column, shard).shape(row)

    def token_grid(self, column: str, row: int) -> Grid:
        """Return the rows and the columns of the grid that a row's patch tokens form.

        A class token comes before the patches, and is no part of the grid. With buckets, the first
        call reads the buckets of all rows, and keeps 8 bytes for each.

        Args:
            column: The name of a column of patch tokens, such as `features/dinov2-vit-b`.
            row: The row.

        Raises:
            StoreError: The column holds no patches, or comes from a factory.

        Example:
            >>> grids = [store.token_grid(f"features/{name}", 0) for name in store.feature_names]
        """
        described, grid = self.column(column), None
        if described.view:  # A further view has buckets of its own.
            return self.view(described.view).token_grid(split_view(column)[1], row)
        if described.kind == "features" and "token" in described.dimensions:
            tokens, conventions = self.stored_shape(column, row)[0], described.conventions
            height = width = conventions["size"]
            if described.has_buckets:
                height, width = self._bucket_sides[row].tolist()
            grid = stored_grid(conventions, tokens, height, width)
        if grid is None:
            raise StoreError(
                f"{column} has no known grid. Only the patch tokens of a built-in encoder or of a "
                "timm model have one."
            )
        return grid

    def rows_by_shape(self, column: str) -> RowsByShape:
        """Return the rows that have each shape in `column`, with the most common shape first.

        Args:
            column: The column's name. A shape is that of one row as `read` returns it.

        Example:
            >>> store.rows_by_shape("moments")
            {(8, 4, 4): array([0, 1, 2, 3])}
        """
        dtype = self.column(column).dtype
        numbers = [n for n, shard in enumerate(self.snapshot.shards) if shard.rows]
        shards = self._ledger.files.map(partial(self._shard_rows, column), numbers)
        parts: dict[tuple[int, ...], list[NDArray[np.int64]]] = {}
        for number, shard in zip(numbers, shards, strict=True):
            for stored, rows in shard.rows_by_shape():
                shape = quantization.value_shape(stored, dtype)
                parts.setdefault(shape, []).append(self._starts[number] + rows)
        most_common = sorted(parts, key=lambda shape: (-sum(map(len, parts[shape])), shape))
        return {shape: np.concatenate(parts[shape]) for shape in most_common}

    def as_zarr(
        self,
        columns: Sequence[str] | None = None,
        *,
        shape: Sequence[int] | None = None,
        pad: bool = False,
    ) -> "dict[str, zarr.Array[Any]]":
        """Return one read-only `zarr.Array` for each column, with the rows of all shards.

        An array gives the values of `read`, and raises as `read` does if data is missing.

        Args:
            columns: The columns' names. The default is all, but a column after the first is
                left out, with a warning, if its rows differ in shape.
            shape: One row's shape, such as `(8, 96, 168)`. Only the samples that have it are
                taken, which `rows_by_shape` lists. Use this for one bucket.
            pad: Whether to pad each axis at its end to the largest row's size, with NaN, with -1
                for codes, or with 0 for masks. Use this for texts and clips.

        Raises:
            StoreError: A column's rows differ in shape, or no row has `shape`.

        Example:
            >>> store.as_zarr(["moments"])["moments"][1:3, :4].shape
            (2, 4, 4, 4)
        """
        from latent_assets.store.zarr_arrays import ZarrArrays  # Importing zarr is slow.

        return ZarrArrays(JoinedColumns(self, columns, shape, pad))

    def to_xarray(
        self,
        columns: Sequence[str] | None = None,
        *,
        shape: Sequence[int] | None = None,
        pad: bool = False,
        chunks: Any = None,
    ) -> "xarray.Dataset":
        """Return a lazy dataset of the columns, with the coordinates `key` and `label` on `sample`.

        Args:
            columns: The columns' names, as for `as_zarr`.
            shape: One row's shape, as for `as_zarr`. It adds the coordinate `row`.
            pad: Whether to pad, as for `as_zarr`. It adds coordinates such as `unpadded_time`.
            chunks: The chunks for dask, as for `xarray.open_dataset`. `{}` gives chunks of about
                32 MB. The default uses no dask, and reads the rows that are selected.

        Raises:
            ImportError: The extra `xarray` is not installed.
            StoreError: A column's rows differ in shape, or no row has `shape`.

        Example:
            >>> store.to_xarray(["moments"])["moments"].sel(key="3.png").dims
            ('channel', 'height', 'width')
        """
        try:
            import xarray
        except ImportError as error:
            raise MissingExtraError(
                "to_xarray needs the extra latent-assets[xarray]. Install it, or use as_zarr."
            ) from error
        from latent_assets.store.xarray_backend import StoreBackend

        options: dict[str, Any] = {"columns": columns, "shape": shape, "pad": pad}
        return xarray.open_dataset(self, engine=StoreBackend, chunks=chunks, **options)  # type: ignore[arg-type]

    @cached_property
    def _direct(self) -> DirectReader:
        return DirectReader(np.array(self._starts))

    def _fill(
        self, column: str, rows: NDArray[np.int64], out: NDArray[Any], at: list[int] | None
    ) -> None:
        """Read through `direct.py` where possible, and fall back to `rows.py` for the rest."""
        targets, shape = out if at is None else map(out.__getitem__, at), out.shape[1:]
        shard_rows = partial(self._shard_rows, column)
        files = self._ledger.files
        unread: Sequence[int] = range(len(rows))
        if isinstance(files, LocalFiles):
            with suppress(OSError):
                unread = self._direct.read_into(column, rows, targets, shape, shard_rows)
        read = files.map(partial(self._read_row, column), (int(rows[left]) for left in unread))
        for left, values in zip(unread, read, strict=True):
            if values.shape != shape:
                raise StoreError(
                    f"these rows of {column} have the shapes {sorted([shape, values.shape])}. "
                    f"The axes are ({', '.join(self.column(column).dimensions)}). "
                    "Read each shape in a call of its own; `rows_by_shape` groups the rows."
                )
            out[left if at is None else at[left]] = values

    def _read_row(self, column: str, row: int, window: range | None = None) -> NDArray[Any]:
        return self._read_in_shard(column, *self._locate(row), window)

    def _read_in_shard(
        self, column: str, shard: int, place: int, window: range | None = None
    ) -> NDArray[Any]:
        rows = self._shard_rows(column, shard)
        with self._explaining_damage(self.snapshot.shards[shard]):
            return rows.read(place, window)

    def _shard_rows(self, column: str, shard: int) -> ShardRows:
        if (column, shard) not in self._rows:
            described = self.column(column)
            receipt = self.receipt(described, self.snapshot.shards[shard])
            reader = CachedArrayReader if self._cached_files else ArrayReader
            self._rows[column, shard] = ShardRows(self._ledger.files, described, receipt, reader)
        return self._rows[column, shard]


def _reopen(
    path: str | os.PathLike[str],
    version: int,
    snapshot: Snapshot,
    files: CachedS3Files | None = None,
    view: str | None = None,
) -> Store:
    return Store(Ledger(path, files), version, snapshot, view)
