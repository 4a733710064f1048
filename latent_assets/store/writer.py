"""Writes one column of one shard: the arrays first, and the receipt last."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.recipe import Compression
from latent_assets.statistics import ChannelStats
from latent_assets.store.arrays import ArrayWriter, WriterThreads
from latent_assets.store.leases import Lease
from latent_assets.store.ledger import Ledger, column_node
from latent_assets.store.nodes import create_group
from latent_assets.store.records import Column, Receipt, SampleTable, Sums, Versioned


class ColumnWriter:
    """Collects a shard's rows in one array for each shape. No reader sees them until `commit`."""

    def __init__(
        self, ledger: Ledger, column: Column, shard: str, compression: Compression = "none"
    ) -> None:
        self._ledger, self._column, self._shard = ledger, column, shard
        self._compression = compression
        # A random name gives every file one writer, however many runs work on this shard.
        self._attempt = f"{column_node(column)}/{shard}/{secrets.token_hex(8)}"
        self._threads = WriterThreads()
        self._arrays: dict[tuple[int, ...], ArrayWriter] = {}
        self._array_of_row: dict[int, int] = {}
        self._extra_rows = 0
        self._truncated: list[int] = []
        self._with_unknown_tokens: list[int] = []
        self._lengths: list[int] = []
        self._stats: ChannelStats | None = None
        create_group(ledger.files, column_node(column), column.model_dump())
        create_group(ledger.files, f"{column_node(column)}/{shard}", {})

    def append(
        self,
        rows: NDArray[Any],
        stats: ChannelStats | None,
        at: Sequence[int] | None = None,
        *,
        is_truncated: bool = False,
        has_unknown_tokens: bool = False,
    ) -> None:
        """Add rows of one shape, (N, *dimensions). `stats` is None if they are counted already.

        `at` gives their places in the sample table, if those are not the next ones. Rows of one
        shape must come in the table's order. Other threads write the rows later, so the caller
        must not change them, and a later call may raise their error.
        """
        at = at or range(len(self._array_of_row), len(self._array_of_row) + len(rows))
        if is_truncated:
            self._truncated += at
        if has_unknown_tokens:
            self._with_unknown_tokens += at
        entries = rows
        if (axis := self._column.sequence_axis) is not None:
            self._lengths += [rows.shape[axis + 1]] * len(rows)
            entries = np.concatenate(np.moveaxis(rows, axis + 1, 1))
        shape = entries.shape[1:]
        if shape not in self._arrays:
            path = f"{self._attempt}-{len(self._arrays)}"
            self._arrays[shape] = ArrayWriter(
                self._ledger.files, self._threads, path, self._column, shape, self._compression
            )
        self._arrays[shape].append(entries)
        self._array_of_row |= dict.fromkeys(at, list(self._arrays).index(shape))
        if stats:
            self._stats = self._stats.merge(stats) if self._stats else stats

    def append_extra(self, row: NDArray[Any]) -> None:
        """Add a row that belongs to no sample. It must come after all the samples' rows."""
        self.append(row[None], None)
        self._extra_rows += 1

    def commit(
        self, table: Versioned[SampleTable], provenance: dict[str, Any], lease: Lease | None = None
    ) -> Receipt:
        """Make the rows durable, and then record in a receipt that they are those of `table`."""
        rows = len(self._array_of_row) - self._extra_rows
        if rows != len(table.record.keys):
            raise ValueError(f"{rows} rows were written for {len(table.record.keys)} samples")
        array_of_row = [self._array_of_row[row] for row in range(len(self._array_of_row))]
        receipt = Receipt(
            content=table.record.content_for(self._column),
            table=table.version,
            rows=rows,
            arrays=[array.finish() for array in self._arrays.values()],
            array_of_row=array_of_row if len(self._arrays) > 1 else None,
            lengths=None if self._column.sequence_axis is None else self._lengths,
            sums=Sums.of(self._stats) if self._stats else None,
            provenance=provenance,
            extra_rows=self._extra_rows,
            truncated=self._truncated,
            with_unknown_tokens=self._with_unknown_tokens,
        )
        self._threads.close()
        if lease:  # The lease is checked last, since a writer that stalls does so while it syncs.
            lease.renew()
        return self._ledger.commit_receipt(self._column, self._shard, receipt)

    def close(self) -> None:
        """Stop the threads, and abandon whatever has not been committed."""
        self._threads.close()
        for array in self._arrays.values():
            array.close()
