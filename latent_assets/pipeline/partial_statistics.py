"""The statistics of the shards that are finished, in a store that has no snapshot yet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from latent_assets.errors import DamagedStoreError
from latent_assets.hashing import digest_json
from latent_assets.statistics import ChannelStats
from latent_assets.store import Column, Ledger
from latent_assets.store.nodes import metadata_path, read_attributes


class Contents(NamedTuple):
    """The digests of a shard's newest sample table, which a receipt must match."""

    of_samples: str
    of_captions: str


class _Finished(NamedTuple):
    """One column of one shard."""

    shard: str
    rows: int
    stats: ChannelStats
    written: float
    """When its receipt was committed."""


def partial_statistics(ledger: Ledger, tables: Mapping[str, Contents]) -> dict[str, Any]:
    """Return `mean`, `std`, `shards` and `samples` for each name of statistics.

    If the recipe has changed between runs, only the columns that were written last count.
    """
    begun = [(column, _finished_shards(ledger, column, tables)) for column in _columns(ledger)]
    begun.sort(key=lambda pair: max((shard.written for shard in pair[1]), default=0))
    latest = {column.name: (column, finished) for column, finished in begun if finished}
    settings = {c.statistics: _shared_settings(c) for c, finished in begun if finished}
    parts: dict[str, list[_Finished]] = defaultdict(list)
    for column, finished in latest.values():
        if _shared_settings(column) == settings[column.statistics]:
            parts[column.statistics] += finished
    return {name: _summary(parts[name]) for name in sorted(parts, key=_latents_first)}


def _latents_first(name: str) -> tuple[bool, str]:
    return name != "latents", name


def _columns(ledger: Ledger) -> Iterator[Column]:
    for node in ledger.column_nodes():
        try:
            attributes = read_attributes(ledger.files, node)
        except DamagedStoreError:
            continue  # A run may be creating the group just now, and `verify` reports damage.
        if attributes:  # Repair leaves a damaged group empty.
            yield Column.model_validate(attributes)


def _finished_shards(
    ledger: Ledger, column: Column, tables: Mapping[str, Contents]
) -> list[_Finished]:
    def finished(shard: str) -> _Finished | None:
        table = tables[shard]
        content = table.of_captions if column.is_of_captions else table.of_samples
        found = ledger.find_receipt(column, shard, content)
        if not (found and found.record.sums):
            return None
        node = ledger.receipts(column, shard).version_node(found.version)
        written = ledger.files.modified(metadata_path(node))
        return _Finished(shard, found.record.rows, found.record.sums.as_stats(), written)

    return list(filter(None, ledger.files.map(finished, tables)))


def _shared_settings(column: Column) -> str:
    """Return a digest that a column has in common with its mirrored partner."""
    settings = dict(column.settings)
    for section in settings.keys() & {"image", "imported"}:
        settings[section] = settings[section] | {"mirrored": None}
    # A column in float32 can stand in for tf32 while its partner does not.
    if settings.get("precision") == "tf32":
        settings["precision"] = "float32"
    return digest_json(settings)


def _summary(parts: list[_Finished]) -> dict[str, Any]:
    stats = reduce(ChannelStats.merge, (part.stats for part in parts))
    rows = {part.shard: part.rows for part in parts}
    return {
        "mean": stats.mean.tolist(),
        "std": stats.std.tolist(),
        "shards": len(rows),
        "samples": sum(rows.values()),
    }
