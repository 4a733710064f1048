"""`verify`: checks every byte that a reader or a later run could use."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.store.array_reader import ArrayReader
from latent_assets.store.leases import Lease
from latent_assets.store.ledger import Ledger, column_node, restore_root
from latent_assets.store.nodes import read_attributes, restore_group
from latent_assets.store.records import PublishedShard, Receipt, Snapshot
from latent_assets.store.series import Series

Progress = Callable[[int, int], None]
"""Takes the rows just checked, and the number of all rows, over all columns."""


class _Damage(NamedTuple):
    message: str
    mend: Callable[[], object]


class _Use(NamedTuple):
    """What the published snapshot takes from a series."""

    version: int
    shard: PublishedShard | None = None


def verify_store(
    path: str | os.PathLike[str], *, repair: bool, progress: Progress | None = None
) -> list[str]:
    """A message for each damaged part. With `repair`, the next run writes those parts anew."""
    messages = []
    try:
        ledger = Ledger(path)
    except DamagedStoreError as damage:
        if not repair:
            return [str(damage)]
        messages.append(str(damage))
        ledger = restore_root(path)
    ledger.require()
    with Lease(ledger.files, "writer", ledger.column_nodes()) if repair else nullcontext():
        for message, mend in _Inspection(ledger, progress).damage():
            messages.append(message)
            if repair:
                mend()
    return messages


class _Inspection:
    def __init__(self, ledger: Ledger, progress: Progress | None) -> None:
        self._ledger = ledger
        self._progress = progress or (lambda rows, total: None)
        self._groups: set[str] = set()
        """Those that hold no record, which only Zarr libraries read."""
        self._receipts: list[tuple[Series[Receipt], int, Receipt]] = []
        self._uses: dict[str, _Use] = {}
        self._snapshot: Snapshot | None = None
        if version := ledger.published_version():
            self._uses[ledger.snapshots.node] = _Use(version)
            with suppress(DamagedStoreError):
                self._snapshot = ledger.snapshots.read(version)
        self._shards = self._snapshot.shards if self._snapshot else []
        self._columns = self._snapshot.columns if self._snapshot else []
        for shard in self._shards:
            self._uses[ledger.tables(shard.name).node] = _Use(shard.table, shard)
            for column in self._columns:
                node = ledger.receipts(column, shard.name).node
                self._uses[node] = _Use(shard.receipts[column.name], shard)

    def damage(self) -> Iterator[_Damage]:
        ledger, columns = self._ledger, {column_node(column): column for column in self._columns}
        # First, or marking a lost receipt would make its column's group anew, and blank.
        for node, column in columns.items():
            yield from self._in_group(node, column.model_dump())
        yield from self._in_series(ledger.snapshots)
        yield from self._in_plans()
        published = {shard.name for shard in self._shards}
        for shard in sorted({*ledger.shards_below("samples"), *published}):
            yield from self._in_series(ledger.tables(shard))
        for node in sorted({*ledger.column_nodes(), *columns}):
            for shard in sorted({*ledger.shards_below(node), *published}):
                yield from self._in_series(ledger.receipts_below(node, shard))
        for node in sorted(self._groups - columns.keys()):
            # One that `gc` has emptied meanwhile is not damaged.
            yield from (
                damage for damage in self._in_group(node, {}) if ledger.files.children(node)
            )
        yield from self._in_arrays()

    def _in_plans(self) -> Iterator[_Damage]:
        damage = list(self._in_series(self._ledger.plans))
        published = {shard.name for shard in self._shards}
        if not damage and (lost := published - self._ledger.planned_shards().keys()):
            message = f"the plan of the shards {abridge(sorted(lost))} is missing from plans/"
            damage.append(_Damage(message, lambda: None))  # any run plans them again
        yield from damage

    def _in_series(self, series: Series[Any]) -> Iterator[_Damage]:
        use = self._uses.get(series.node)
        for version in sorted({*series.versions(), *([use.version] if use else [])}):
            self._groups.update(series.marks(version))
            is_published = use is not None and use.version == version
            if series.is_bad(version) and not is_published:
                continue
            self._groups.update([series.node, *map(str, PurePosixPath(series.node).parents[:-1])])
            try:
                record = series.read(version)
            except DamagedStoreError as error:
                yield from self._report(series, version, error, series.give_up)
                continue
            if is_published and use and use.shard and not use.shard.describes(record):
                other = f"{series.version_node(version)} is not the record that was published"
                yield from self._report(series, version, other, series.mark_bad)
            elif isinstance(record, Receipt):
                self._receipts.append((series, version, record))

    def _in_group(self, node: str, attributes: dict[str, Any]) -> Iterator[_Damage]:
        try:
            read_attributes(self._ledger.files, node)
        except DamagedStoreError as error:
            yield _Damage(str(error), partial(restore_group, self._ledger.files, node, attributes))

    def _in_arrays(self) -> Iterator[_Damage]:
        total = sum(receipt.rows for *_, receipt in self._receipts)
        for series, version, receipt in self._receipts:
            try:
                for array in receipt.arrays:
                    ArrayReader(self._ledger.files, array).verify()
            except DamagedStoreError as error:
                yield from self._report(series, version, error, series.mark_bad)
            self._progress(receipt.rows, total)

    def _report(
        self, series: Series[Any], version: int, problem: object, mend: Callable[[int, str], None]
    ) -> Iterator[_Damage]:
        """Unless `gc`, which removes a record before its arrays, has taken it meanwhile."""
        use = self._uses.get(series.node)
        is_published = use and use.version == version and self._is_still_published()
        if is_published or version in series.versions():
            name = series.node.rpartition("/")[2]
            message = f"shard {name} is damaged: {problem}" if name.isdecimal() else str(problem)
            yield _Damage(message, partial(mend, version, message))

    def _is_still_published(self) -> bool:
        return self._ledger.published_version() == self._uses[self._ledger.snapshots.node].version
