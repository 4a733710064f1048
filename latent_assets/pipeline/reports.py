"""What the pipeline tells its callers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from latent_assets.errors import abridge
from latent_assets.models import Usage
from latent_assets.pipeline.columns.contract import ColumnProducer, Stage
from latent_assets.sources import Stamp
from latent_assets.statistics import ChannelStats
from latent_assets.store import Receipt, SampleTable


class ColumnReport(NamedTuple):
    producer: ColumnProducer
    receipt: Receipt
    encoded: int = 0
    """How many rows went through the model in this call."""


@dataclass(frozen=True)
class ShardReport:
    shard: str
    table: SampleTable
    source_bytes: int
    columns: list[ColumnReport]
    usage: dict[str, Usage] = field(default_factory=dict)
    """This says for each column that a model wrote to in this call how the model ran."""
    stamp: Stamp | None = None
    """This is the quick check that found the shard current, unless the shard needed a pass."""

    def of_stage(self, stage: Stage) -> list[ColumnReport]:
        return [column for column in self.columns if column.producer.stage == stage]

    def encoded(self, stage: Stage) -> int:
        return max((column.encoded for column in self.of_stage(stage)), default=0)


class ShardFailure(NamedTuple):
    shard: str
    reason: str


@dataclass(frozen=True)
class Coverage:
    """How much of the source the store holds, as the recipe asks for it."""

    shards: int
    missing: list[str]
    samples: int
    rejected: int
    would_differ: dict[str, int]
    """Under plain decoding: how many samples corrected decoding would change, by reason."""
    statistics: dict[str, ChannelStats]
    """Empty unless the store is complete."""
    snapshot: int | None
    """The published snapshot that holds all this, if the store is complete."""
    captioned: int
    truncated: dict[str, int]
    """By column: how many captions were cut."""
    unknown_tokens: dict[str, int] = field(default_factory=dict, kw_only=True)
    """This says for each column how many captions have a part that its tokenizer cannot read."""
    buckets: dict[str, int]
    added: int = field(default=0, kw_only=True)
    """If this call published, the new snapshot has this many keys that the one before lacked."""
    removed: int = field(default=0, kw_only=True)
    dropped_columns: list[str] = field(default_factory=list, kw_only=True)

    @property
    def complete(self) -> bool:
        return not self.missing

    def describe(self) -> str:
        if self.complete:
            return f"All {self.shards:,} shards are in snapshot {self.snapshot}."
        return (
            f"{len(self.missing):,} of {self.shards:,} shards are missing or out of date "
            f"({abridge(self.missing)}), so nothing was published."
        )


class Observer:
    """Hears of a run's progress, always from the thread that started it. This one ignores it."""

    def work_found(self, source_bytes: int) -> None:
        """This much of the source has to be read."""

    def advanced(self, samples: int, source_bytes: float) -> None:
        """That many more samples, and about that much of the source, are dealt with."""

    def shard_finished(self, report: ShardReport) -> None:
        """A shard is up to date."""

    def surveyed(self, coverage: Coverage) -> None:
        """The store has been compared with the source, and published if complete."""
