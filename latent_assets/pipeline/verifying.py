"""Checks every byte of the published snapshot."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from latent_assets.errors import DamagedStoreError
from latent_assets.store import Ledger, open_store


def verify_store(path: Path, *, repair: bool) -> list[str]:
    """A message for each damaged part. With `repair`, the next run writes those parts anew."""
    store, ledger = open_store(path), Ledger(path)
    damage = []
    for shard in store.snapshot.shards:
        parts: list[tuple[Callable[[], object], Any, int]] = [
            (partial(store.table, shard), ledger.tables(shard.name), shard.table)
        ]
        for column in store.snapshot.columns:
            receipts = ledger.receipts(column, shard.name)
            parts.append(
                (partial(store.verify, column, shard), receipts, shard.receipts[column.name])
            )
        for check, series, version in parts:
            try:
                check()
            except DamagedStoreError as error:
                damage.append(str(error))
                if repair:
                    series.mark_bad(version, str(error))
    return damage
