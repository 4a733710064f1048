"""This package defines the records in a store's groups: plans, tables, receipts and snapshots.

The fields' names are part of the stored format, and docs/format.md specifies every field.
"""

from latent_assets.store.records.base import Record, RecordT, Versioned
from latent_assets.store.records.columns import Column, ColumnKind
from latent_assets.store.records.plans import Plan, PlannedShard
from latent_assets.store.records.receipts import ArrayRecord, Receipt, Sums
from latent_assets.store.records.snapshots import PublishedShard, Snapshot
from latent_assets.store.records.tables import SampleTable, TextRow, caption_hash, clip_key, file_of

__all__ = [
    "ArrayRecord",
    "Column",
    "ColumnKind",
    "Plan",
    "PlannedShard",
    "PublishedShard",
    "Receipt",
    "Record",
    "RecordT",
    "SampleTable",
    "Snapshot",
    "Sums",
    "TextRow",
    "Versioned",
    "caption_hash",
    "clip_key",
    "file_of",
]
