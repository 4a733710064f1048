"""This module finds the rows that a store already has, so that a run need not encode them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import DamagedStoreError
from latent_assets.store.files import Files
from latent_assets.store.ledger import Ledger, Series, column_node
from latent_assets.store.records import Column, Receipt
from latent_assets.store.rows import ShardRows

MAX_INDEXED_ROWS = 4_000_000
"""An index of this many rows takes 96 MB."""


@dataclass(eq=False)
class _CommittedRows:
    """These rows belong to one receipt, which is read only when one of them is wanted."""

    files: Files
    column: Column
    series: Series[Receipt]
    version: int

    @cached_property
    def receipt(self) -> Receipt:
        return self.series.read(self.version)

    def read(self, row: int) -> NDArray[Any]:
        """Read a row. On damage, mark the receipt bad so that a retry skips it, and re-raise."""
        try:
            return self._rows.read(row)
        except DamagedStoreError as damage:
            self.series.mark_bad(self.version, str(damage))
            raise

    @cached_property
    def _rows(self) -> ShardRows:
        return ShardRows(self.files, self.column, self.receipt)


_Place = tuple[_CommittedRows, int]
"""A place is a receipt's rows, and a row's number among them."""


class RowIndex:
    """A row index finds a column's row in any shard, by the hash of what it was computed from.

    The index holds the rows that were committed when it was made, up to `MAX_INDEXED_ROWS`.
    """

    def __init__(self, ledger: Ledger, column: Column) -> None:
        self._receipts: list[_CommittedRows] = []
        packed, starts = bytearray(), [0]
        for shard in _changed_shards_first(ledger, column):
            if starts[-1] >= MAX_INDEXED_ROWS:
                break
            for rows, hashes in _receipts_of(ledger, column, shard):
                self._receipts.append(rows)
                packed += bytes.fromhex("".join(hashes))
                starts.append(starts[-1] + len(hashes))
        # Each 128-bit hash is kept as two integers, and the rows are sorted by the first.
        high, low = np.frombuffer(packed, "u8").reshape(-1, 2).T
        self._starts = np.array(starts)
        self._order = np.argsort(high, kind="stable")
        self._high, self._low = high[self._order], low[self._order]

    def find(self, content: str) -> _Place | None:
        if not self._receipts:
            return None
        high, low = np.frombuffer(bytes.fromhex(content), "u8")
        at = self._high.searchsorted(high)
        if at == len(self._high) or self._high[at] != high or self._low[at] != low:
            return None
        number = self._starts.searchsorted(self._order[at], side="right") - 1
        return self._receipts[number], int(self._order[at] - self._starts[number])


class EarlierRows:
    """This class looks up the rows of one column that a shard can reuse, by their input's hash.

    It searches the shard's own receipts first, and falls back to `index`.
    """

    def __init__(
        self, ledger: Ledger, column: Column, shard: str, index: RowIndex | None = None
    ) -> None:
        self._index = index or RowIndex(ledger, column)
        self._places: dict[str, _Place | None] = {}
        self._used: set[_CommittedRows] = set()
        for rows, hashes in _receipts_of(ledger, column, shard):
            for row, content in enumerate(hashes):
                self._places.setdefault(content, (rows, row))

    @property
    def provenances(self) -> list[dict[str, Any]]:
        """Return the provenance of each receipt that a row has been read from."""
        return [rows.receipt.provenance for rows in self._used]

    def __contains__(self, content: str) -> bool:
        if content not in self._places:
            self._places[content] = self._index.find(content)
        return self._places[content] is not None

    def is_truncated(self, content: str) -> bool:
        rows, row = self._place_of(content)
        return row in rows.receipt.truncated

    def has_unknown_tokens(self, content: str) -> bool:
        rows, row = self._place_of(content)
        return row in rows.receipt.with_unknown_tokens

    def read(self, content: str) -> NDArray[Any]:
        rows, row = self._place_of(content)
        values = rows.read(row)
        self._used.add(rows)
        return values

    def _place_of(self, content: str) -> _Place:
        if content in self and (place := self._places[content]):
            return place
        raise KeyError(content)


def _receipts_of(
    ledger: Ledger, column: Column, shard: str
) -> Iterator[tuple[_CommittedRows, list[str]]]:
    """Yield each of the shard's usable receipts, with the hash of each of its rows."""
    series = ledger.receipts(column, shard)
    unplaced = {found.record.content: found for found in series.usable()}
    tables = ledger.tables(shard).usable()
    while unplaced and (table := next(tables, None)):
        if receipt := unplaced.pop(table.record.content_for(column), None):
            rows = _CommittedRows(ledger.files, column, series, receipt.version)
            stored = receipt.record.rows + receipt.record.extra_rows
            yield rows, table.record.hashes_of(column.input)[:stored]


def _changed_shards_first(ledger: Ledger, column: Column) -> list[str]:
    """List the shards with several tables first, since a file that left one may come back."""
    shards = ledger.shards_below(column_node(column))
    tables = ledger.files.map(lambda shard: ledger.tables(shard).numbered_folders(), shards)
    is_unchanged = {shard: len(found) == 1 for shard, found in zip(shards, tables, strict=True)}
    return sorted(shards, key=is_unchanged.__getitem__)
