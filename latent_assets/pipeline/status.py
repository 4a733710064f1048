"""This module summarises a store for `status`. No source or model is needed."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

from latent_assets import quantization
from latent_assets.conventions import MAIN_VIEW
from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.pipeline.row_counts import RowCounts
from latent_assets.pipeline.tallies import SampleTally
from latent_assets.statistics import ChannelStats
from latent_assets.store import Column, Ledger, Store, open_store
from latent_assets.store.files import files_at
from latent_assets.store.nodes import metadata_path, read_attributes

# Each shard has the `contents` of its newest sample table.
_Digests = Mapping[str, Mapping[str, str]]


def store_status(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the coverage, columns, rejects and statistics as plain data.

    Before the first snapshot, the statistics are those of the shards that are finished.
    """
    ledger = Ledger(path)
    shards = sorted(ledger.planned_shards(), key=int)
    store = open_store(path) if not ledger.exists() or ledger.snapshots.versions() else None
    # Collect unpublished rejects too, since users need them most when too many block publishing.
    newest_rejects, digests = dict[str, str](), {}
    tables = ledger.files.map(lambda shard: ledger.tables(shard).newest(), shards)
    for shard, newest in zip(shards, tables, strict=True):
        if newest:
            newest_rejects |= newest.record.rejects
            if store is None:
                digests[shard] = newest.record.contents
    read = sum(ledger.files.map(lambda shard: bool(ledger.tables(shard).versions()), shards))
    tally, rejects, would_differ = SampleTally(), dict[str, str](), dict[str, str]()
    published, limit, columns, views, counts = 0, None, {}, {}, RowCounts()
    if store is None:
        statistics = _partial_statistics(ledger, digests)
    else:
        for table in store.tables():
            tally.add(table)
            counts.add(RowCounts.of(table))
            rejects |= table.rejects
            would_differ |= table.would_differ
        snapshot = store.snapshot
        published, limit = len(snapshot.shards), snapshot.recipe.get("limit")
        views = snapshot.recipe.get("views", {})
        columns = {each.name: column_status(store, each) for each in snapshot.columns}
        statistics = {name: _mean_and_std(store.stats(name)) for name in snapshot.statistics}
        for name in {column.statistics for column in snapshot.columns if column.is_discrete}:
            statistics.pop(name, None)  # Codes are indices, whose mean says nothing.
    return {
        "store": str(path),
        "snapshot": None if store is None else store.version,
        "complete": store is not None and published == len(shards),
        "limit": limit if limit == counts.files + len(rejects) else None,
        "shards": {"planned": len(shards), "read": read, "published": published},
        "samples": tally.samples,
        "rejected": len(rejects),
        "labelled": tally.samples - tally.unlabelled,
        "captioned": tally.captioned,
        "buckets": dict(tally.buckets.most_common()),
        "classes": [] if store is None else store.classes,
        "columns": columns,
        "rejects": rejects,
        "unpublished_rejects": {k: why for k, why in newest_rejects.items() if k not in rejects},
        "would_differ": would_differ,
        "statistics": statistics,
        "statistics_are_partial": store is None and bool(statistics),
        **counts.as_data(),
    } | ({"views": views, "view_buckets": tally.buckets_of_views()} if views else {})


def column_status(store: Store, column: Column) -> dict[str, Any]:
    shapes, stored_bytes, truncated = set(), 0, 0
    for receipt in files_at(store.path).map(partial(store.receipt, column), store.snapshot.shards):
        shapes |= {tuple(array.shape[1:]) for array in receipt.arrays}
        stored_bytes += receipt.stored_bytes
        truncated += len(receipt.truncated)
    shapes = {quantization.value_shape(shape, column.dtype) for shape in shapes}
    axis = column.sequence_axis
    return {
        # None stands for the length of a sequence.
        "shapes": [[*s] if axis is None else [*s[:axis], None, *s[axis:]] for s in sorted(shapes)],
        "dtype": column.dtype,
        "bytes": stored_bytes,
        "fingerprint": column.fingerprint,
        "conventions": column.conventions,
    } | ({"truncated": truncated} if column.is_of_captions else {})


def describe_shapes(column: dict[str, Any]) -> str:
    """Name the shapes in a column's status, with T for the length of a sequence."""
    return abridge(("x".join(str(n or "T") for n in shape) for shape in column["shapes"]), 3)


def describe_model(column: dict[str, Any]) -> str:
    """Name the model in a column's status."""
    conventions = column["conventions"]
    model = str(conventions.get("model", "none"))
    if conventions.get("demo_model"):
        model += " (demo model)"
    if conventions.get("imported"):
        model += f" (as declared; imported from {conventions['imported']})"
    return model


def _mean_and_std(stats: ChannelStats) -> dict[str, Any]:
    return {"mean": stats.mean.tolist(), "std": stats.std.tolist()}


class _FinishedShard(NamedTuple):
    name: str
    rows: int
    stats: ChannelStats
    written_at: float


def _partial_statistics(ledger: Ledger, digests: _Digests) -> dict[str, Any]:
    """Merge the finished shards' statistics. If recipes differ, use the one written last."""
    begun = [(column, _finished_shards(ledger, column, digests)) for column in _columns(ledger)]
    begun.sort(key=lambda pair: max((shard.written_at for shard in pair[1]), default=0))
    latest = {column.name: (column, finished) for column, finished in begun if finished}
    settings = {c.statistics: _shared_settings(c) for c, finished in begun if finished}
    parts: dict[str, list[_FinishedShard]] = defaultdict(list)
    for column, finished in latest.values():
        if _shared_settings(column) == settings[column.statistics] and not column.is_discrete:
            parts[column.statistics] += finished
    statistics = {}
    for name in sorted(parts, key=lambda name: (name != "latents", name)):
        stats = reduce(ChannelStats.merge, (shard.stats for shard in parts[name]))
        rows = {shard.name: shard.rows for shard in parts[name]}
        statistics[name] = _mean_and_std(stats) | {
            "shards": len(rows),
            "samples": sum(rows.values()),
        }
    return statistics


def _columns(ledger: Ledger) -> Iterator[Column]:
    for node in ledger.column_nodes():
        # A run may be creating the group just now, and repair leaves a damaged one empty.
        with suppress(DamagedStoreError):
            if attributes := read_attributes(ledger.files, node):
                yield Column.model_validate(attributes)


def _finished_shards(ledger: Ledger, column: Column, digests: _Digests) -> list[_FinishedShard]:
    def finished(shard: str) -> _FinishedShard | None:
        content = digests[shard].get(MAIN_VIEW if column.view else column.input, "")
        found = ledger.find_receipt(column, shard, content)
        if not (found and found.record.sums):
            return None
        node = ledger.receipts(column, shard).version_node(found.version)
        written_at = ledger.files.modified(metadata_path(node))
        return _FinishedShard(shard, found.record.rows, found.record.sums.as_stats(), written_at)

    return list(filter(None, ledger.files.map(finished, digests)))


def _shared_settings(column: Column) -> dict[str, Any]:
    """Return the settings that a column has in common with its mirrored partner."""
    settings = dict(column.settings)
    for section in settings.keys() & {"image", "video", "imported"}:
        settings[section] = settings[section] | {"mirrored": None}
    # Treat tf32 as float32, since only one column of the pair may have been switched to float32.
    if settings.get("precision") == "tf32":
        settings["precision"] = "float32"
    return settings
