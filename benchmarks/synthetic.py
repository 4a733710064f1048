"""This module writes stores of random rows for the benchmarks, without a source or a model."""

from pathlib import Path

import numpy as np

from latent_assets.hashing import digest_bytes
from latent_assets.statistics import ChannelStats
from latent_assets.store import Column, ColumnWriter, Ledger, PublishedShard, SampleTable, Snapshot

SHARD_SIZE = 4096
_AXES = {2: ["token", "channel"], 3: ["channel", "height", "width"]}


def write_store(path: Path, columns: dict[str, np.ndarray]) -> None:
    """The keys, hashes and stamps are as long as ImageNet's."""
    ledger = Ledger(path)
    ledger.create()
    described = [column_for(name, rows) for name, rows in columns.items()]
    shards, count = [], len(columns["moments"])
    for start in range(0, count, SHARD_SIZE):
        name, rows = f"{len(shards):05d}", range(start, min(start + SHARD_SIZE, count))
        table = ledger.tables(name).commit(table_for(rows))
        for column in described:
            writer = ColumnWriter(ledger, column, name)
            stats = ChannelStats(1, np.zeros(1), np.zeros(1))
            writer.append(columns[column.name][rows.start : rows.stop], stats)
            writer.commit(table, {})
        shards.append(
            PublishedShard(
                name=name,
                rows=len(rows),
                rejected=0,
                content=table.record.content,
                table=table.version,
                receipts=dict.fromkeys(columns, 1),
            )
        )
    ledger.snapshots.commit(
        Snapshot(recipe={}, classes=[], columns=described, shards=shards, statistics={})
    )


def column_for(name: str, rows: np.ndarray) -> Column:
    return Column(
        name=name,
        fingerprint="0" * 32,
        settings={},
        conventions={"scaling_factor": 0.18215, "shift_factor": None, "latents_mean": None},
        dtype=rows.dtype.name,
        dimensions=_AXES[rows.ndim - 1],
        statistics=name,
    )


def table_for(rows: range) -> SampleTable:
    hashes = [digest_bytes(b"%d" % row) for row in rows]
    return SampleTable(
        keys=[f"n{row // 1281:08d}/n{row // 1281:08d}_{row % 99991}.JPEG" for row in rows],
        labels=[row // 1281 for row in rows],
        hashes=hashes,
        rejects={},
        stamp="",
        file_stamps=[content[:16] for content in hashes],
        decode="",
        decoders="",
    )
