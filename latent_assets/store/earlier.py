"""The rows that a shard already has, for a run to carry over into its next version."""

from typing import Any

from numpy.typing import NDArray

from latent_assets.errors import DamagedStoreError
from latent_assets.store.ledger import Ledger
from latent_assets.store.records import Column, Receipt, Versioned, caption_hash
from latent_assets.store.rows import ShardRows


class EarlierRows:
    """The rows of one column in all of a shard's receipts, by the hash of their source."""

    def __init__(self, ledger: Ledger, column: Column, shard: str) -> None:
        self._files = ledger.files
        self._column = column
        self._series = ledger.receipts(column, shard)
        self._places: dict[str, tuple[Versioned[Receipt], int]] = {}
        self._readers: dict[int, ShardRows] = {}
        self.provenances: list[dict[str, Any]] = []
        """Of each receipt that a row has been read from."""

        unplaced = {receipt.record.content: receipt for receipt in self._series.usable()}
        tables = ledger.tables(shard).usable()
        while unplaced and (table := next(tables, None)):
            if receipt := unplaced.pop(table.record.content_for(column), None):
                extra = [caption_hash("")] * receipt.record.extra_rows
                for row, content in enumerate(table.record.hashes_for(column) + extra):
                    self._places.setdefault(content, (receipt, row))

    def __contains__(self, content: str) -> bool:
        return content in self._places

    def is_truncated(self, content: str) -> bool:
        (_, receipt), row = self._places[content]
        return row in receipt.truncated

    def read(self, content: str) -> NDArray[Any]:
        """Damage raises, and is marked, so that the next attempt does without that receipt."""
        (version, receipt), row = self._places[content]
        if version not in self._readers:
            self._readers[version] = ShardRows(self._files, self._column, receipt)
            self.provenances.append(receipt.provenance)
        try:
            return self._readers[version].read(row)
        except DamagedStoreError as damage:
            self._series.mark_bad(version, str(damage))
            raise
