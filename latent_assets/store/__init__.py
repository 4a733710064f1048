"""This package writes, reads and maintains the Zarr store. Only this package knows its layout.

The pipeline writes rows with `ColumnWriter` and commits records through `Ledger`. A trainer reads
the published snapshot through `Store`. docs/format.md specifies the layout.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.store.earlier import EarlierRows, RowIndex
from latent_assets.store.gc import GcReport, collect_garbage
from latent_assets.store.leases import Lease, live_leases
from latent_assets.store.ledger import Ledger, column_node
from latent_assets.store.normalization import NORMALIZATIONS, Normalize
from latent_assets.store.opening import open_store
from latent_assets.store.reader import Store
from latent_assets.store.records import (
    Column,
    ColumnKind,
    PlannedShard,
    PublishedShard,
    Receipt,
    SampleTable,
    Snapshot,
    Sums,
    Versioned,
    caption_hash,
    clip_key,
    file_of,
)
from latent_assets.store.rows import ShardRows
from latent_assets.store.samples import Clip
from latent_assets.store.verification import verify_store
from latent_assets.store.writer import ColumnWriter

__all__ = [
    "NORMALIZATIONS",
    "Clip",
    "Column",
    "ColumnKind",
    "ColumnWriter",
    "EarlierRows",
    "GcReport",
    "Lease",
    "Ledger",
    "Normalize",
    "PlannedShard",
    "PublishedShard",
    "Receipt",
    "RowIndex",
    "SampleTable",
    "ShardRows",
    "Snapshot",
    "Store",
    "Sums",
    "Versioned",
    "caption_hash",
    "clip_key",
    "collect_garbage",
    "column_node",
    "file_of",
    "live_leases",
    "open_store",
    "verify_store",
]
keep_released_names(__name__)
