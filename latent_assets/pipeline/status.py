"""A summary of a store, made without its source or its models."""

import os
from collections import Counter
from functools import partial
from typing import Any

from latent_assets import quantization
from latent_assets.pipeline.partial_statistics import Contents, partial_statistics
from latent_assets.store import Column, Ledger, Store, open_store
from latent_assets.store.series import Series


def store_status(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Coverage, columns, rejects and statistics, as plain data."""
    ledger = Ledger(path)
    planned = ledger.planned_shards()
    shards = sorted(planned, key=int)
    series = [ledger.tables(shard) for shard in shards]
    is_unpublished = ledger.exists() and not ledger.snapshots.versions()
    # Too many rejects stop a run from publishing, and that is when they are most wanted.
    found, contents = dict[str, str](), dict[str, Contents]()
    for shard, newest in zip(shards, ledger.files.map(Series.newest, series), strict=True):
        if newest:
            found |= newest.record.rejects
            if is_unpublished:
                contents[shard] = Contents(newest.record.content, newest.record.caption_content)
    unpublished: dict[str, Any] = {
        "store": str(path),
        "snapshot": None,
        "complete": False,
        "limit": None,
        "shards": {
            "planned": len(planned),
            "read": sum(map(bool, ledger.files.map(Series.versions, series))),
            "published": 0,
        },
        "samples": 0,
        "rejected": 0,
        "labelled": 0,
        "captioned": 0,
        "buckets": {},
        "classes": [],
        "columns": {},
        "rejects": {},
        "unpublished_rejects": found,
        "would_differ": {},
        "statistics": {},
        "statistics_are_partial": False,
    }
    if is_unpublished:
        statistics = partial_statistics(ledger, contents)
        return unpublished | {"statistics": statistics, "statistics_are_partial": bool(statistics)}
    store = open_store(path)
    published = len(store.snapshot.shards)
    buckets, would_differ, captioned = Counter[str](), dict[str, str](), 0
    for table in store.tables():
        buckets += table.buckets
        would_differ |= table.would_differ
        captioned += sum(map(bool, table.captions))
    limit = store.snapshot.recipe.get("limit")
    return unpublished | {
        "snapshot": store.version,
        "limit": limit if limit == len(store) + len(store.rejects) else None,
        "complete": published == len(planned),
        "shards": unpublished["shards"] | {"published": published},
        "samples": len(store),
        "rejected": len(store.rejects),
        "labelled": int((store.labels >= 0).sum()),
        "classes": store.classes,
        "columns": {
            column.name: _column_status(ledger, store, column) for column in store.snapshot.columns
        },
        "rejects": store.rejects,
        "unpublished_rejects": {key: found[key] for key in found if key not in store.rejects},
        "would_differ": would_differ,
        "captioned": captioned,
        "buckets": dict(buckets.most_common()),
        "statistics": {
            name: {"mean": store.stats(name).mean.tolist(), "std": store.stats(name).std.tolist()}
            for name in store.snapshot.statistics
        },
    }


def _column_status(ledger: Ledger, store: Store, column: Column) -> dict[str, Any]:
    shapes, stored_bytes, truncated = set(), 0, 0
    for receipt in ledger.files.map(partial(store.receipt, column), store.snapshot.shards):
        shapes |= {tuple(array.shape[1:]) for array in receipt.arrays}
        stored_bytes += receipt.stored_bytes
        truncated += len(receipt.truncated)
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
    } | ({"truncated": truncated} if column.is_of_captions else {})
