"""The store's record of what is planned, done and published."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from latent_assets.errors import DamagedStoreError, StoreError
from latent_assets.remote import as_path_or_url
from latent_assets.store.files import TEMPORARY_PREFIX, Files
from latent_assets.store.local_files import LocalFiles
from latent_assets.store.nodes import METADATA, create_group, read_attributes, restore_group
from latent_assets.store.records import (
    Column,
    Plan,
    PlannedShard,
    Receipt,
    SampleTable,
    Snapshot,
    Versioned,
)
from latent_assets.store.s3_files import S3Files
from latent_assets.store.series import Series

FORMAT = "latent-assets"
FORMAT_VERSION = 1

_ROOT_ATTRIBUTES = {"format": FORMAT, "format_version": FORMAT_VERSION}
_FINGERPRINT = re.compile(r"[0-9a-f]{32}")

# What a file system or a file browser leaves in a folder that its owner calls empty.
_NOT_CONTENT = (TEMPORARY_PREFIX, "lost+found", ".DS_Store")


class Ledger:
    """The numbered records of the store at `path`, which need not exist yet.

    A path that holds anything else, or a newer format, is refused.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.files = _files_at(path)
        self.path = self.files.root
        self.plans = Series(self.files, "plans", Plan)
        self.snapshots = Series(self.files, "snapshots", Snapshot)
        self._check_format()

    def exists(self) -> bool:
        return self.files.exists(METADATA)

    def create(self) -> None:
        """Create the store, unless it exists."""
        create_group(self.files, "", _ROOT_ATTRIBUTES)

    def require(self) -> None:
        if not self.exists():
            raise StoreError(f"there is no store at {self.path}. `latent-assets run` makes one.")

    def published_version(self) -> int | None:
        """The highest, whatever its state: an older one must never stand in for it."""
        return max(self.snapshots.versions(), default=None)

    def read_snapshot(self, version: int) -> Snapshot:
        try:
            return self.snapshots.read(version)
        except DamagedStoreError as damage:
            raise DamagedStoreError(
                f"{self.path}: {damage}. Run the recipe again to publish a new snapshot."
            ) from None

    def tables(self, shard: str) -> Series[SampleTable]:
        return Series(self.files, f"samples/{shard}", SampleTable)

    def receipts(self, column: Column, shard: str) -> Series[Receipt]:
        return self.receipts_below(column_node(column), shard)

    def receipts_below(self, column: str, shard: str) -> Series[Receipt]:
        return Series(self.files, f"{column}/{shard}", Receipt)

    def column_nodes(self, below: str = "columns") -> Iterator[str]:
        """The group of every column and fingerprint on disk."""
        for name in sorted(self.files.children(below)):
            node = f"{below}/{name}"
            # A feature's name may look like a fingerprint, but then it has one below it.
            has_deeper = any(map(_FINGERPRINT.fullmatch, self.files.children(node)))
            if has_deeper or not _FINGERPRINT.fullmatch(name):
                yield from self.column_nodes(node)
            elif not self._is_a_copy(node):
                yield node

    def shards_below(self, node: str) -> list[str]:
        return sorted(name for name in self.files.children(node) if name.isdecimal())

    def planned_shards(self) -> dict[str, PlannedShard]:
        """All shards, by name. Those of a damaged plan are left out, and so are planned anew."""
        plans = (plan.record for plan in self.plans.usable())
        return {name: shard for plan in plans for name, shard in plan.shards.items()}

    def extend_plan(self, version: int, shards: dict[str, PlannedShard]) -> bool:
        """False if another writer took this version first."""
        # Were a lost plan restored, it could put a file in a second shard.
        for lost in set(range(1, version)) - {plan.version for plan in self.plans.usable()}:
            self.plans.give_up(lost, "damaged or missing, and planned anew")
        return self.plans.create(version, Plan(shards=shards))

    def find_receipt(self, column: Column, shard: str, content: str) -> Versioned[Receipt] | None:
        """The receipt that holds this column for rows with this content, if there is one."""
        receipts = self.receipts(column, shard).usable()
        return next((found for found in receipts if found.record.content == content), None)

    def commit_receipt(self, column: Column, shard: str, receipt: Receipt) -> Receipt:
        """The receipt that stands: this one, or that of a run which did the same work first."""
        series = self.receipts(column, shard)
        while True:
            version = series.next_version()
            if rival := self.find_receipt(column, shard, receipt.content):
                return rival.record
            if series.create(version, receipt):
                return receipt

    def _is_a_copy(self, column: str) -> bool:
        """As a user's `cp -r columns/moments columns/moments.bak` makes."""
        with suppress(DamagedStoreError, KeyError):
            name = read_attributes(self.files, column)["name"]
            return column.rpartition("/")[0] != f"columns/{name}"
        return False

    def _check_format(self) -> None:
        # Listed first: a store being created beside us gets its document before anything else.
        contents = [name for name in self.files.children("") if not name.startswith(_NOT_CONTENT)]
        if not contents:
            return
        try:
            attributes = json.loads(self.files.read(METADATA))["attributes"]
            ours, version = attributes["format"] == FORMAT, int(attributes["format_version"])
        except (DamagedStoreError, ValueError, KeyError, TypeError):
            ours, version = False, 0
        if ours and version > FORMAT_VERSION:
            raise StoreError(
                f"{self.path} has format version {version}, but this release knows only up to "
                f"{FORMAT_VERSION}. Upgrade latent-assets. (If no newer release wrote it, its "
                f"{METADATA} is damaged: delete that, and use `latent-assets verify --repair`.)"
            )
        with suppress(DamagedStoreError):
            if ours and read_attributes(self.files, ""):
                return
        # Our checksum on a record tells a store with a damaged root from another program's folder.
        if self.plans.newest() or self.snapshots.newest():
            raise DamagedStoreError(
                f"{self.path}/{METADATA} is missing or has changed. "
                "`latent-assets verify --repair` restores it."
            )
        raise StoreError(
            f"{self.path} holds something other than a latent-assets store, "
            "and was left as it is. Choose another path."
        )


def restore_root(path: str | os.PathLike[str]) -> Ledger:
    """For a store that `Ledger` has refused as damaged."""
    restore_group(_files_at(path), "", _ROOT_ATTRIBUTES)
    return Ledger(path)


def column_node(column: Column) -> str:
    return f"columns/{column.name}/{column.fingerprint}"


def _files_at(path: str | os.PathLike[str]) -> Files:
    address = as_path_or_url(path, for_writing=True)
    return S3Files(address) if isinstance(address, str) else LocalFiles(address)
