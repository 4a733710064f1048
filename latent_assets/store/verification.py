"""`verify`: checks every byte that a reader or a later run could use."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.store.array_reader import ArrayReader
from latent_assets.store.leases import Lease
from latent_assets.store.ledger import Ledger, column_node, restore_root
from latent_assets.store.nodes import read_attributes, restore_group
from latent_assets.store.records import Receipt, SampleTable, Snapshot
from latent_assets.store.series import Series

Progress = Callable[[int, int], None]
"""Takes the rows just checked, and the number of all rows, over all columns."""


class _Damage(NamedTuple):
    message: str
    mend: Callable[[], object]


def verify_store(path: Path, *, repair: bool, progress: Progress | None = None) -> list[str]:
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
        """Those that hold a series. Like the groups above them, only Zarr libraries read them."""
        self._marks: list[str] = []
        self._receipts: list[tuple[str, Series[Receipt], int, Receipt]] = []
        self._published: dict[str, dict[int, str]] = {}
        """By series: the version that the published snapshot names, with its content."""
        self._snapshot: Snapshot | None = None

    def damage(self) -> Iterator[_Damage]:
        yield from self._in_snapshots()
        yield from self._in_plans()
        for node in sorted({*self._ledger.shard_nodes(), *self._published}):
            column, _, shard = node.rpartition("/")
            series: Series[Any] = self._ledger.tables(shard)
            if node != series.node:
                series = self._ledger.receipts_below(column, shard)
            yield from self._in_series(series, f"shard {shard} is damaged: ")
        yield from self._in_groups()
        yield from self._in_arrays()

    def _in_snapshots(self) -> Iterator[_Damage]:
        snapshots = self._ledger.snapshots
        for version in snapshots.versions()[-1:]:
            self._published[snapshots.node] = {version: ""}
            with suppress(DamagedStoreError):
                self._snapshot = snapshots.read(version)
        yield from self._in_series(snapshots)
        self._published.clear()
        if not self._snapshot:
            return
        for shard in self._snapshot.shards:
            self._published[self._ledger.tables(shard.name).node] = {shard.table: shard.content}
            for column in self._snapshot.columns:
                node = self._ledger.receipts(column, shard.name).node
                self._published[node] = {shard.receipts[column.name]: shard.content}

    def _in_plans(self) -> Iterator[_Damage]:
        damage = list(self._in_series(self._ledger.plans))
        published = {shard.name for shard in self._snapshot.shards} if self._snapshot else set()
        if not damage and (lost := published - self._ledger.planned_shards().keys()):
            message = f"the plan of the shards {abridge(sorted(lost))} is missing from plans/"
            damage.append(_Damage(message, lambda: None))  # any run plans them again
        yield from damage

    def _in_series(self, series: Series[Any], subject: str = "") -> Iterator[_Damage]:
        published = self._published.get(series.node, {})
        for version in sorted({*series.versions(), *published}):
            self._marks += series.marks(version)
            if series.is_bad(version) and version not in published:
                continue
            self._groups.add(series.node)
            try:
                record = series.read(version)
                is_rows = isinstance(record, SampleTable | Receipt)
                if is_rows and record.content != published.get(version, record.content):
                    raise DamagedStoreError(
                        f"{series.version_node(version)} is not what was published"
                    )
            except DamagedStoreError as error:
                yield from self._unless_collected(series, version, f"{subject}{error}")
                continue
            if isinstance(record, Receipt):
                self._receipts.append((subject, series, version, record))

    def _in_groups(self) -> Iterator[_Damage]:
        files = self._ledger.files
        described = self._snapshot.columns if self._snapshot else []
        attributes = {column_node(column): column.model_dump() for column in described}
        above = {str(parent) for node in self._groups for parent in Path(node).parents[:-1]}
        for node in sorted({*above, *self._groups, *self._marks}):
            try:
                read_attributes(files, node)
            except DamagedStoreError as error:
                if files.exists(node):
                    restore = partial(restore_group, files, node, attributes.get(node, {}))
                    yield _Damage(str(error), restore)

    def _in_arrays(self) -> Iterator[_Damage]:
        total = sum(receipt.rows for *_, receipt in self._receipts)
        for subject, series, version, receipt in self._receipts:
            try:
                for array in receipt.arrays:
                    ArrayReader(self._ledger.files, array).verify()
            except DamagedStoreError as error:
                yield from self._unless_collected(series, version, f"{subject}{error}")
            self._progress(receipt.rows, total)

    def _unless_collected(
        self, series: Series[Any], version: int, message: str
    ) -> Iterator[_Damage]:
        """`gc` may be at work beside us, and removes a record before its arrays."""
        if version in self._published.get(series.node, {}) or version in series.versions():
            mark = partial(series.mark_bad, version, message)
            is_plan = series is self._ledger.plans
            yield _Damage(message, partial(self._ledger.give_up_plan, version) if is_plan else mark)
