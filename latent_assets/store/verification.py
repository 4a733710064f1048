"""`verify` checks every byte that a reader or a later run could use, and can mark the damage."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import PurePosixPath
from typing import Any

from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.store.leases import Lease
from latent_assets.store.ledger import Ledger, Series, column_node, restore_root
from latent_assets.store.nodes import read_attributes, restore_group, verify_array_metadata
from latent_assets.store.records import PublishedShard, Receipt, Snapshot
from latent_assets.store.rows import ArrayReader

Progress = Callable[[int, int], None]
"""The callback takes the number of rows just checked, and the total over all columns."""


def verify_store(
    path: str | os.PathLike[str], *, repair: bool, progress: Progress | None = None
) -> list[str]:
    """Return a message for each damaged part. `repair` marks them for the next run to rewrite."""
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
        verifier = _Verifier(ledger, repair)
        verifier.check_records()
        verifier.check_arrays(progress)
    return messages + verifier.messages


class _Verifier:
    """The verifier walks a store once, and collects a message for each damaged part."""

    def __init__(self, ledger: Ledger, repair: bool) -> None:
        self._ledger, self._repair = ledger, repair
        self.messages: list[str] = []
        self._plain_groups: set[str] = set()  # Zarr libraries read groups without a record too.
        self._receipts: list[tuple[Series[Receipt], int, Receipt]] = []
        self._snapshot = Snapshot(recipe={}, classes=[], columns=[], shards=[], statistics={})
        self._version = ledger.published_version()
        # Each series maps to the version that readers use, and to the shard that it describes.
        self._published: dict[str, tuple[int, PublishedShard | None]] = {}
        if self._version:
            self._published[ledger.snapshots.node] = self._version, None
            with suppress(DamagedStoreError):
                self._snapshot = ledger.snapshots.read(self._version)
        for node, version, shard in ledger.records_of(self._snapshot):
            self._published[node] = version, shard

    def check_records(self) -> None:
        ledger, shards = self._ledger, {shard.name for shard in self._snapshot.shards}
        columns = {column_node(column): column for column in self._snapshot.columns}
        # Check the columns first, or marking a lost receipt would recreate them with no attributes.
        for node, column in columns.items():
            self._check_group(node, column.model_dump())
        self._check_series(ledger.snapshots)
        self._check_plans(shards)
        for shard in sorted({*ledger.shards_below("samples"), *shards}):
            self._check_series(ledger.tables(shard))
        for node in sorted({*ledger.column_nodes(), *columns}):
            for shard in sorted({*ledger.shards_below(node), *shards}):
                self._check_series(ledger.receipts_below(node, shard))
        for node in sorted(self._plain_groups - columns.keys()):
            self._check_group(node, {})

    def check_arrays(self, progress: Progress | None) -> None:
        """Check the arrays of the receipts that `check_records` has found."""
        total = sum(receipt.rows for *_, receipt in self._receipts)
        for series, version, receipt in self._receipts:
            try:
                for array in receipt.arrays:
                    verify_array_metadata(self._ledger.files, array)
                    ArrayReader(self._ledger.files, array).verify()
            except DamagedStoreError as error:
                self._report(series, version, error, series.mark_bad)
            if progress:
                progress(receipt.rows, total)

    def _check_plans(self, shards: set[str]) -> None:
        reported = len(self.messages)
        self._check_series(self._ledger.plans)
        if len(self.messages) > reported:
            return
        # A lost plan needs no repair, because any run plans its shards again.
        if lost := sorted(shards - self._ledger.planned_shards().keys()):
            self.messages.append(f"the plan of the shards {abridge(lost)} is missing from plans/")

    def _check_series(self, series: Series[Any]) -> None:
        published, shard = self._published.get(series.node, (None, None))
        for version in sorted(filter(None, {*series.versions(), published})):
            self._plain_groups.update(series.marks(version))
            if series.is_bad(version) and version != published:
                continue
            parents = PurePosixPath(series.version_node(version)).parents[:-1]
            self._plain_groups.update(map(str, parents))
            try:
                record = series.read(version)
            except DamagedStoreError as error:
                self._report(series, version, error, series.give_up)
                continue
            if version == published and shard and not shard.describes(record):
                problem = f"{series.version_node(version)} is not the record that was published"
                self._report(series, version, problem, series.mark_bad)
            elif isinstance(record, Receipt):
                self._receipts.append((series, version, record))

    def _check_group(self, node: str, attributes: dict[str, Any]) -> None:
        try:
            read_attributes(self._ledger.files, node)
        except DamagedStoreError as error:
            # A plain group that `gc` has emptied meanwhile is not damaged.
            if attributes or self._ledger.files.children(node):
                self.messages.append(str(error))
                if self._repair:
                    restore_group(self._ledger.files, node, attributes)

    def _report(
        self, series: Series[Any], version: int, problem: object, mark: Callable[[int, str], None]
    ) -> None:
        """Report a damaged record, unless `gc` has removed it meanwhile."""
        published, _ = self._published.get(series.node, (None, None))
        is_in_use = version == published and self._ledger.published_version() == self._version
        if is_in_use or version in series.versions():
            name = series.node.rpartition("/")[2]
            message = f"shard {name} is damaged: {problem}" if name.isdecimal() else str(problem)
            self.messages.append(message)
            if self._repair:
                mark(version, message)
