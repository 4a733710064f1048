"""A column that is stored in float32 satisfies a recipe that asks for the same column in tf32."""

from dataclasses import replace

from latent_assets.hashing import digest_json
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.store import Column, Ledger, column_node


def in_float32(producer: ColumnProducer) -> ColumnProducer:
    """Return the float32 twin of a tf32 producer. Any other producer is returned as it is."""
    if producer.precision != "tf32" or not producer.runs_a_model:
        return producer
    settings = producer.column.settings | {"precision": "float32"}
    changes = {"settings": settings, "fingerprint": digest_json(settings)}
    return replace(producer, column=producer.column.model_copy(update=changes), precision="float32")


def prefer_stored_float32(producer: ColumnProducer, ledger: Ledger) -> ColumnProducer:
    """Return the float32 twin of a tf32 producer, if the store has begun that twin.

    A store that has both goes on with the published one, or else with the one that is further on.
    """
    twin = in_float32(producer)
    if twin is producer or not ledger.shards_below(column_node(twin.column)):
        return producer
    newest = ledger.snapshots.newest()
    published = set(map(column_node, newest.record.columns)) if newest else set()
    for candidate in (twin, producer):
        if column_node(candidate.column) in published:
            return candidate
    return max(
        producer, twin, key=lambda candidate: _count_written_shards(ledger, candidate.column)
    )


def _count_written_shards(ledger: Ledger, column: Column) -> int:
    def has_receipt(shard: str) -> bool:
        return bool(ledger.receipts(column, shard).versions())

    return sum(ledger.files.map(has_receipt, ledger.shards_below(column_node(column))))
