"""What the store's groups hold in their attributes."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, GetPydanticSchema

from latent_assets.conventions import Conventions
from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.recipe import Compression
from latent_assets.statistics import ChannelStats

# A record keeps the keys that this release does not know, and the types that its numbers have.
_KEPT_AS_WRITTEN = GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))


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


def caption_hash(caption: str) -> str:
    return digest_bytes(caption.encode())


class SampleTable(Record):
    """What one shard held when it was read. `keys`, `labels` and `hashes` go row for row."""

    keys: list[str]
    labels: list[int]
    hashes: list[str]
    rejects: dict[str, str]
    stamp: str
    """A digest of the files' names, sizes, times and labels: the quick check for changes."""
    inodes: str = ""
    """This is a digest of the files' inode numbers, or empty if they had no steady ones."""
    decode: str
    """The settings that have a say in what is rejected."""
    decoders: str
    """What judged the rejects. Other decoders may accept them."""
    file_stamps: list[str] = []
    """The quick check for each row. Empty if a file changed while the shard was read."""
    would_differ: dict[str, str] = {}
    """Under plain decoding, why corrected decoding would give these keys other pixels."""
    captions: list[str | None] = []
    """For each row. Empty if none has one."""
    frames: list[list[int]] = []
    """With buckets, for each row: where its crop lies. docs/format.md lists the numbers."""
    seconds: list[float] = []
    """This gives the length of each row's clip. It is empty for images and for imported rows."""

    @cached_property
    def content(self) -> str:
        """A digest of the rows' contents, in order. It ties a column's rows to this table."""
        return digest_bytes("".join(self.hashes).encode())

    @property
    def all_captions(self) -> list[str | None]:
        return self.captions or [None] * len(self.keys)

    @cached_property
    def caption_hashes(self) -> list[str]:
        return [caption_hash(caption or "") for caption in self.all_captions]

    @cached_property
    def caption_content(self) -> str:
        """As `content`, for the columns that are computed from the captions."""
        return digest_bytes("".join(self.caption_hashes).encode())

    def hashes_for(self, column: "Column") -> list[str]:
        """Of what each of the column's rows is computed from."""
        return self.caption_hashes if column.is_of_captions else self.hashes

    def content_for(self, column: "Column") -> str:
        return self.caption_content if column.is_of_captions else self.content

    @property
    def buckets(self) -> Counter[str]:
        """How many rows each has, by `WIDTHxHEIGHT`."""
        return Counter(f"{width}x{height}" for _, _, height, width, *_ in self.frames)

    def has_the_rows_of(self, other: "SampleTable") -> bool:
        return (self.hashes, self.captions) == (other.hashes, other.captions)

    def says_the_same_as(self, other: "SampleTable") -> bool:
        """Apart from the stamps."""
        facts = type(self).model_fields.keys() - {"stamp", "inodes", "file_stamps"}
        return all(getattr(self, name) == getattr(other, name) for name in facts)


class Column(Record):
    name: str
    fingerprint: str
    settings: dict[str, Any]
    """All that decides the values. The fingerprint is its digest."""
    conventions: Annotated[Conventions, _KEPT_AS_WRITTEN]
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

    @property
    def is_of_captions(self) -> bool:
        return self.name.startswith(("text/", "text_pooled/"))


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
    extra_rows: int = 0
    """Rows after the samples'. A column of captions has one, for the empty caption."""
    truncated: list[int] = []
    """The rows whose caption was cut to the encoder's length."""
    with_unknown_tokens: list[int] = []
    """In these rows' captions, the tokenizer read some text as its unknown token."""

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
    caption_content: str | None = None
    """If the snapshot has columns of captions."""

    def describes(self, record: SampleTable | Receipt) -> bool:
        """A lost record's number can be taken again, by a record of other rows."""
        if isinstance(record, Receipt):
            return record.content in (self.content, self.caption_content)
        return self.stamp in (None, record.stamp) and record.content == self.content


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

    @property
    def digest(self) -> str:
        """A store that is built anew counts its snapshots from 1 again."""
        return digest_json(self.model_dump())
