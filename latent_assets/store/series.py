"""Numbered records: how every commit is made, with no lock and no rename."""

import logging
from collections.abc import Iterator
from typing import Generic

from latent_assets.errors import DamagedStoreError
from latent_assets.store.files import Files
from latent_assets.store.nodes import create_group, metadata_path, read_attributes, restore_group
from latent_assets.store.records import RecordT, Versioned

logger = logging.getLogger(__name__)

_BAD = "bad"
_CONFIRMED = "confirmed"


class Series(Generic[RecordT]):
    """The groups `000001`, `000002`, ... below one group, each holding one record."""

    def __init__(self, files: Files, node: str, record_type: type[RecordT]) -> None:
        self._files = files
        self.node = node
        self._record_type = record_type

    def version_node(self, version: int) -> str:
        return f"{self.node}/{version:06d}"

    def numbered_folders(self) -> list[int]:
        return sorted(int(name) for name in self._files.children(self.node) if name.isdecimal())

    def versions(self) -> list[int]:
        """A crash can leave a folder whose record never appeared. A mark shows that one did."""
        folders = self.numbered_folders()
        return [n for n in folders if self._has_group(self.version_node(n)) or self.marks(n)]

    def read(self, version: int) -> RecordT:
        node = self.version_node(version)
        # Marking a lost record as bad leaves an empty group in its place.
        if not (attributes := read_attributes(self._files, node)):
            raise DamagedStoreError(f"the record {node} is lost")
        return self._record_type.model_validate(attributes)

    def usable(self) -> Iterator[Versioned[RecordT]]:
        """The records that a writer may build on, newest first."""
        for version in reversed(self.versions()):
            if self.is_bad(version):
                continue
            try:
                yield Versioned(version, self.read(version))
            except DamagedStoreError as damage:
                logger.warning("%s, so it is not used.", damage)

    def newest(self) -> Versioned[RecordT] | None:
        """The newest usable record."""
        return next(self.usable(), None)

    def next_version(self) -> int:
        """Ask before looking at the records, so that `create` fails if one came in between."""
        return max(self.versions(), default=0) + 1

    def create(self, version: int, record: RecordT) -> bool:
        """Commit a record under this number. False if another writer took the number first."""
        return create_group(self._files, self.version_node(version), record.model_dump())

    def commit(self, record: RecordT) -> Versioned[RecordT]:
        """Make this the newest record, unless an equal one already is."""
        while True:
            version = self.next_version()
            if self.newest() == (version - 1, record):
                return Versioned(version - 1, record)
            if self.create(version, record):
                return Versioned(version, record)

    def mark_bad(self, version: int, reason: str) -> None:
        create_group(self._files, self._mark(version, _BAD), {"reason": reason})

    def give_up(self, version: int, reason: str) -> None:
        """Mark a record that cannot be read, and empty it, or Zarr libraries would trip over it."""
        if not self.is_bad(version):
            restore_group(self._files, self.version_node(version), {})
            self.mark_bad(version, reason)

    def is_bad(self, version: int) -> bool:
        return self._has_group(self._mark(version, _BAD))

    def confirm(self, version: int) -> None:
        """Leave proof of a record, so that its loss cannot make an older one the newest."""
        create_group(self._files, self._mark(version, _CONFIRMED), {})

    def marks(self, version: int) -> list[str]:
        nodes = (self._mark(version, name) for name in (_BAD, _CONFIRMED))
        return list(filter(self._has_group, nodes))

    def parts(self, version: int) -> list[str]:
        """What to remove, in an order in which the record never looks lost, or good again."""
        node = self.version_node(version)
        return [self._mark(version, _CONFIRMED), metadata_path(node), node]

    def _has_group(self, node: str) -> bool:
        return self._files.exists(metadata_path(node))

    def _mark(self, version: int, name: str) -> str:
        return f"{self.version_node(version)}/{name}"
