"""A summary of a store, made without its source or its models."""

from pathlib import Path
from typing import Any

from latent_assets import quantization
from latent_assets.store import Column, Ledger, Store, open_store


def store_status(path: Path) -> dict[str, Any]:
    """Coverage, columns, rejects and statistics, as plain data."""
    ledger = Ledger(path)
    planned = ledger.planned_shards()
    # Too many rejects stop a run from publishing, and that is when they are most wanted.
    tables = filter(None, (ledger.tables(shard).newest() for shard in sorted(planned, key=int)))
    found = {key: reason for table in tables for key, reason in table.record.rejects.items()}
    unpublished: dict[str, Any] = {
        "store": str(path),
        "snapshot": None,
        "complete": False,
        "shards": {
            "planned": len(planned),
            "read": sum(bool(ledger.tables(shard).versions()) for shard in planned),
            "published": 0,
        },
        "samples": 0,
        "rejected": 0,
        "labelled": 0,
        "classes": [],
        "columns": {},
        "rejects": {},
        "unpublished_rejects": found,
        "would_differ": {},
        "statistics": {},
    }
    if ledger.exists() and not ledger.snapshots.versions():
        return unpublished
    store = open_store(path)
    published = len(store.snapshot.shards)
    return unpublished | {
        "snapshot": store.version,
        "complete": published == len(planned),
        "shards": unpublished["shards"] | {"published": published},
        "samples": len(store),
        "rejected": len(store.rejects),
        "labelled": int((store.labels >= 0).sum()),
        "classes": store.classes,
        "columns": {
            column.name: _column_status(store, column) for column in store.snapshot.columns
        },
        "rejects": store.rejects,
        "unpublished_rejects": {key: found[key] for key in found if key not in store.rejects},
        "would_differ": {
            key: reason
            for shard in store.snapshot.shards
            for key, reason in store.table(shard).would_differ.items()
        },
        "statistics": {
            name: {"mean": store.stats(name).mean.tolist(), "std": store.stats(name).std.tolist()}
            for name in store.snapshot.statistics
        },
    }


def _column_status(store: Store, column: Column) -> dict[str, Any]:
    shapes, stored_bytes = set(), 0
    for shard in store.snapshot.shards:
        receipt = store.receipt(column, shard)
        shapes |= {tuple(array.shape[1:]) for array in receipt.arrays}
        stored_bytes += receipt.stored_bytes
    if column.dtype == quantization.DTYPE:
        shapes = {(*shape[:-1], shape[-1] - quantization.SCALE_BYTES) for shape in shapes}
    axis = column.sequence_axis
    return {
        # None stands for the length of a sequence.
        "shapes": [
            list(shape) if axis is None else [*shape[:axis], None, *shape[axis:]]
            for shape in sorted(shapes)
        ],
        "dtype": column.dtype,
        "bytes": stored_bytes,
        "fingerprint": column.fingerprint,
        "conventions": column.conventions,
    }
