"""The only package that knows the layout on disk. docs/format.md specifies it."""

from latent_assets.store.ledger import Ledger
from latent_assets.store.normalization import NORMALIZATIONS, Normalize
from latent_assets.store.reader import Store, open_store
from latent_assets.store.records import (
    Column,
    PlannedShard,
    PublishedShard,
    Receipt,
    SampleTable,
    Snapshot,
    Sums,
    Versioned,
)
from latent_assets.store.writer import ColumnWriter

__all__ = [
    "NORMALIZATIONS",
    "Column",
    "ColumnWriter",
    "Ledger",
    "Normalize",
    "PlannedShard",
    "PublishedShard",
    "Receipt",
    "SampleTable",
    "Snapshot",
    "Store",
    "Sums",
    "Versioned",
    "open_store",
]
