"""Numbered records: how every commit is made, with no lock and no rename."""

import logging
from collections.abc import Iterator
from typing import Generic

from latent_assets.errors import DamagedStoreError
from latent_assets.store.files import Files
from latent_assets.store.nodes import create_group, metadata_path, read_attributes
from latent_assets.store.records import RecordT, Versioned

logger = logging.getLogger(__name__)


class Series(Generic[RecordT]):
    """The groups `000001`, `000002`, ... below one group, each holding one record."""

    def __init__(self, files: Files, node: str, record_type: type[RecordT]) -> None:
        self._files = files
        self._node = node
        self._record_type = record_type

    def versions(self) -> list[int]:
        numbers = sorted(int(name) for name in self._files.children(self._node) if name.isdigit())
        # A crash can leave a folder whose document never appeared.
        return [n for n in numbers if self._files.exists(metadata_path(self._version_node(n)))]

    def read(self, version: int) -> RecordT:
        node = self._version_node(version)
        # Marking a lost record as bad leaves an empty group in its place.
        if not (attributes := read_attributes(self._files, node)):
            raise DamagedStoreError(f"the record {node} is lost")
        return self._record_type.model_validate(attributes)

    def usable(self) -> Iterator[Versioned[RecordT]]:
        """The records that a writer may build on, newest first."""
        for version in reversed(self.versions()):
            if self._files.exists(metadata_path(self._bad_mark(version))):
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
        return create_group(self._files, self._version_node(version), record.model_dump())

    def commit(self, record: RecordT) -> Versioned[RecordT]:
        """Make this the newest record, unless an equal one already is."""
        while True:
            version = self.next_version()
            if self.newest() == (version - 1, record):
                return Versioned(version - 1, record)
            if self.create(version, record):
                return Versioned(version, record)

    def mark_bad(self, version: int, reason: str) -> None:
        create_group(self._files, self._bad_mark(version), {"reason": reason})

    def _version_node(self, version: int) -> str:
        return f"{self._node}/{version:06d}"

    def _bad_mark(self, version: int) -> str:
        return f"{self._version_node(version)}/bad"
