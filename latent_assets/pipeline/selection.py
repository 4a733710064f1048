"""Selects what a job works on: all planned samples, or under `limit` the first few."""

from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from latent_assets.errors import SourceError, SourceUnavailableError
from latent_assets.pipeline.first_samples import FirstSamples
from latent_assets.sources import KINDS, ShardSource, SourceContext
from latent_assets.store import Ledger, PlannedShard


class CutShard(PlannedShard):
    """A shard of which a trial takes only the start. It is never written to the plan."""

    whole: PlannedShard
    samples: int
    """How many samples the trial takes."""


class Selection(NamedTuple):
    shards: dict[str, PlannedShard]
    is_trial: bool = False
    """This is true if the limit leaves out some of the plan."""


def open_shard(origin: SourceContext, shard: PlannedShard) -> ShardSource:
    kind = KINDS[shard.kind]
    source = kind.open(origin, shard.files)
    if kind.is_archive and isinstance(shard, CutShard):
        return FirstSamples(source, shard.samples)
    return source


def select(
    shards: Mapping[str, PlannedShard], limit: int | None, origin: SourceContext, ledger: Ledger
) -> Selection:
    """Take shards in order until they hold `limit` samples, including those to be rejected."""
    if limit is None:
        return Selection(dict(shards))
    taken, wanted = {}, limit
    for name, shard in shards.items():
        is_archive = KINDS[shard.kind].is_archive
        held = _count(origin, shard, ledger, name, wanted) if is_archive else len(shard.files)
        taken[name] = shard
        if held > wanted:
            files = shard.files[:wanted]  # An archive is one file, so it stays.
            taken[name] = CutShard(kind=shard.kind, files=files, whole=shard, samples=wanted)
        if held >= wanted:
            return Selection(taken, is_trial=held > wanted or len(taken) < len(shards))
        wanted -= held
    return Selection(taken)


def _count(
    origin: SourceContext, shard: PlannedShard, ledger: Ledger, name: str, wanted: int
) -> int:
    """Count an archive's samples. Any result above `wanted` only means that it holds more."""
    archive, more = open_shard(origin, shard), wanted + 1
    whole, cut = archive.stamp().digest, FirstSamples(archive, wanted).stamp().digest
    for _, table in ledger.tables(name).usable():
        if table.stamp == whole:
            return len(table.keys) + len(table.rejects)
        if table.stamp == cut:
            return more
    try:
        return sum(1 for _ in islice(archive.samples(), more))
    except SourceUnavailableError:
        raise
    except SourceError:
        return more  # The trial ends with this shard, and reports its fault as any run does.
