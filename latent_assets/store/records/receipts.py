"""A receipt names the arrays that hold one column of one shard, and has their sums."""

from typing import Any, Self

import numpy as np

from latent_assets.conventions import (
    Compression,
)
from latent_assets.statistics import ChannelStats
from latent_assets.store.records.base import Record


class Sums(Record):
    """Sums are the stored form of `ChannelStats`."""

    count: int
    mean: list[float]
    squared_deviations: list[float]

    @classmethod
    def of(cls, stats: ChannelStats) -> Self:
        mean, deviations = stats.mean.tolist(), stats.squared_deviations.tolist()
        return cls(count=stats.count, mean=mean, squared_deviations=deviations)

    def as_stats(self) -> ChannelStats:
        return ChannelStats(self.count, np.array(self.mean), np.array(self.squared_deviations))


class ArrayRecord(Record):
    """This record describes one Zarr array, which is chunked along its first axis only."""

    path: str
    shape: list[int]
    dtype: str
    dimensions: list[str]
    chunk_length: int
    chunks_per_file: int
    compression: Compression
    file_sizes: list[int]

    def file_name(self, number: int) -> str:
        return f"{self.path}/c.{number}" + ".0" * (len(self.shape) - 1)


class Receipt(Record):
    """A receipt is written last, and proves that a column of a shard is whole."""

    content: str
    table: int
    """The rows were encoded from this version of the sample table."""
    rows: int
    arrays: list[ArrayRecord]
    array_of_row: list[int] | None
    """If there are several arrays, this list says which one holds each row."""
    lengths: list[int] | None
    """In a column of sequences, this list has each row's length."""
    sums: Sums | None
    provenance: dict[str, Any]
    """The provenance names the device, the precision and the throughput of the computation."""
    extra_rows: int = 0
    """Extra rows follow the samples' rows. Only text has them, as `SampleTable.text_rows` says."""
    truncated: list[int] = []
    """These rows' captions were truncated to the encoder's maximum length."""
    with_unknown_tokens: list[int] = []
    """In these rows' captions, the tokenizer read some text as its unknown token."""

    @property
    def stored_bytes(self) -> int:
        return sum(sum(array.file_sizes) for array in self.arrays)
