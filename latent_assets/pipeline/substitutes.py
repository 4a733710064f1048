"""Lets a column that is stored in float32 stand in for the same column in tf32."""

from collections.abc import Sequence
from dataclasses import replace

from latent_assets.hashing import digest_json
from latent_assets.pipeline.columns import Output
from latent_assets.store import Column, Ledger, column_node


def in_float32(output: Output) -> Output:
    """Return the float32 twin of a tf32 output. Any other output is returned as it is."""
    if output.precision != "tf32" or output.model is None:
        return output
    settings = output.column.settings | {"precision": "float32"}
    changes = {"settings": settings, "fingerprint": digest_json(settings)}
    return replace(output, column=output.column.model_copy(update=changes), precision="float32")


def with_stored_substitutes(outputs: Sequence[Output], ledger: Ledger) -> list[Output]:
    """Replace each tf32 output by its float32 twin, if the store has begun that twin.

    A store that has both goes on with the published one, or else with the one that is further on.
    """
    chosen = []
    for output in outputs:
        twin = in_float32(output)
        takes_twin = twin is not output and _is_ahead(ledger, twin.column, output.column)
        chosen.append(twin if takes_twin else output)
    return chosen


def _is_ahead(ledger: Ledger, column: Column, rival: Column) -> bool:
    if not ledger.shards_below(column_node(column)):
        return False
    newest = ledger.snapshots.newest()
    published = set(map(column_node, newest.record.columns)) if newest else set()
    if published & {column_node(column), column_node(rival)}:
        return column_node(column) in published
    return _shards_with_receipts(ledger, column) > _shards_with_receipts(ledger, rival)


def _shards_with_receipts(ledger: Ledger, column: Column) -> int:
    def has_receipt(shard: str) -> bool:
        return bool(ledger.receipts(column, shard).versions())

    return sum(ledger.files.map(has_receipt, ledger.shards_below(column_node(column))))
