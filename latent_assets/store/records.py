"""What the store's groups hold in their attributes."""

from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from latent_assets.hashing import digest_bytes
from latent_assets.recipe import Compression
from latent_assets.statistics import ChannelStats


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


RecordT = TypeVar("RecordT", bound=Record)


class Versioned(NamedTuple, Generic[RecordT]):
    """A record and its number in the series that it belongs to."""

    version: int
    record: RecordT


class PlannedShard(Record):
    kind: str
    """How its files are read: a name in the table of source kinds."""
    files: list[str]
    """Paths below the source's root."""


class Plan(Record):
    """The shards that one step of planning added, by name."""

    shards: dict[str, PlannedShard]


class SampleTable(Record):
    """What one shard held when it was read. `keys`, `labels` and `hashes` go row for row."""

    keys: list[str]
    labels: list[int]
    hashes: list[str]
    rejects: dict[str, str]
    stamp: str
    """A digest of the files' names, sizes, times and labels: the quick check for changes."""
    decode: str
    """The settings that have a say in what is rejected."""
    decoders: str
    """What judged the rejects. Other decoders may accept them."""
    file_stamps: list[str] = []
    """The quick check for each row. Empty if a file changed while the shard was read."""
    would_differ: dict[str, str] = {}
    """Under plain decoding, why corrected decoding would give these keys other pixels."""

    @cached_property
    def content(self) -> str:
        """A digest of the rows' contents, in order. It ties a column's rows to this table."""
        return digest_bytes("".join(self.hashes).encode())

    def says_the_same_as(self, other: "SampleTable") -> bool:
        """Apart from the stamps."""
        facts = type(self).model_fields.keys() - {"stamp", "file_stamps"}
        return all(getattr(self, name) == getattr(other, name) for name in facts)


class Column(Record):
    name: str
    fingerprint: str
    settings: dict[str, Any]
    """All that decides the values. The fingerprint is its digest."""
    conventions: dict[str, Any]
    """What a reader needs to interpret the values, and where they came from."""
    dtype: str
    dimensions: list[str]
    """The names of one sample's axes."""
    sequence_axis: int | None = None
    """The axis along which samples differ in length and are joined, if there is one."""
    statistics: str
    """The name of the statistics that this column counts toward."""

    @property
    def is_imported(self) -> bool:
        """Whether another tool computed it, so that its conventions are only what was declared."""
        return "imported" in self.settings


class Sums(Record):
    """`ChannelStats` as it is written down."""

    count: int
    mean: list[float]
    squared_deviations: list[float]

    @classmethod
    def of(cls, stats: ChannelStats) -> Self:
        return cls(
            count=stats.count,
            mean=stats.mean.tolist(),
            squared_deviations=stats.squared_deviations.tolist(),
        )

    def as_stats(self) -> ChannelStats:
        return ChannelStats(self.count, np.array(self.mean), np.array(self.squared_deviations))


class ArrayRecord(Record):
    """One Zarr array, chunked along its first axis only."""

    path: str
    shape: list[int]
    dtype: str
    dimensions: list[str]
    chunk_length: int
    chunks_per_file: int
    compression: Compression
    file_sizes: list[int]


class Receipt(Record):
    """The proof, written last, that a column of a shard is whole."""

    content: str
    table: int
    """The version of the sample table whose hashes these rows were encoded from."""
    rows: int
    arrays: list[ArrayRecord]
    array_of_row: list[int] | None
    """Which array holds each row, if there are several."""
    lengths: list[int] | None
    """Each row's length, in a column of sequences."""
    sums: Sums | None
    provenance: dict[str, Any]
    """How it was computed: the device, the precision used, the rate."""

    @property
    def stored_bytes(self) -> int:
        return sum(sum(array.file_sizes) for array in self.arrays)


class PublishedShard(Record):
    name: str
    rows: int
    rejected: int
    content: str
    table: int
    receipts: dict[str, int]
    """The version of each column's receipt."""
    stamp: str | None = None
    """The table's. It covers the keys and the labels, as the content does not."""

    def describes(self, record: SampleTable | Receipt) -> bool:
        """A lost record's number can be taken again, by a record of other rows."""
        has_its_stamp = isinstance(record, Receipt) or self.stamp in (None, record.stamp)
        return has_its_stamp and record.content == self.content


class Snapshot(Record):
    """The complete set of tables and receipts that readers see."""

    recipe: dict[str, Any]
    classes: list[str]
    columns: list[Column]
    shards: list[PublishedShard]
    statistics: dict[str, Sums]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)
