"""A trial is a run with a `limit`. This module selects the first samples of the plan for it."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from latent_assets.errors import SourceError, SourceUnavailableError
from latent_assets.hashing import digest_json
from latent_assets.pipeline.tallies import count_inputs
from latent_assets.sources import (
    KINDS,
    Findings,
    Sample,
    ShardSource,
    SourceContext,
    Stamp,
    findings_of,
    skip_contents,
)
from latent_assets.store import Ledger, PlannedShard


class CutShard(PlannedShard):
    """A trial takes only the first `samples` of this shard. The plan never records the cut."""

    whole: PlannedShard
    samples: int


class Selection(NamedTuple):
    shards: dict[str, PlannedShard]
    is_trial: bool = False
    """This is False if the limit is large enough to cover the whole plan."""


def open_planned_shard(origin: SourceContext, shard: PlannedShard) -> ShardSource:
    kind = KINDS[shard.kind]
    source = kind.open(origin, shard.files)
    if kind.is_archive and isinstance(shard, CutShard):
        return FirstSamples(source, shard.samples)
    return source


def select(
    shards: Mapping[str, PlannedShard], limit: int | None, origin: SourceContext, ledger: Ledger
) -> Selection:
    """Take shards in order until they hold `limit` samples, including those to be rejected.

    A video counts as one sample, however many clips it gives.
    """
    if limit is None:
        return Selection(dict(shards))
    taken, wanted = {}, limit
    for name, shard in shards.items():
        is_archive = KINDS[shard.kind].is_archive
        held = _count(origin, shard, ledger, name, wanted) if is_archive else len(shard.files)
        taken[name] = shard
        if held > wanted:
            files = shard.files[:wanted]  # An archive is one file, so the slice keeps it.
            taken[name] = CutShard(kind=shard.kind, files=files, whole=shard, samples=wanted)
        if held >= wanted:
            return Selection(taken, is_trial=held > wanted or len(taken) < len(shards))
        wanted -= held
    return Selection(taken)


def _count(
    origin: SourceContext, shard: PlannedShard, ledger: Ledger, name: str, wanted: int
) -> int:
    """Count an archive's samples. Any result above `wanted` only means that it holds more."""
    archive, more = open_planned_shard(origin, shard), wanted + 1
    whole, cut = archive.stamp().digest, FirstSamples(archive, wanted).stamp().digest
    for _, table in ledger.tables(name).usable():
        if table.stamp == whole:
            return count_inputs(table)
        if table.stamp == cut:
            return more
    skip_contents(archive)
    try:
        return sum(1 for _ in islice(archive.samples(), more))
    except SourceUnavailableError:
        raise
    except SourceError:
        return more  # The trial ends with this shard, and reports its fault as any run does.


class FirstSamples:
    """This source offers the first `count` samples of an archive as if they were all."""

    def __init__(self, archive: ShardSource, count: int) -> None:
        self._archive = archive
        self._count = count
        self._unread: Iterator[Sample] = iter(())

    def stamp(self) -> Stamp:
        return self._marked(self._archive.stamp())

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        self._unread = self._archive.samples()
        for sample in islice(self._unread, self._count):
            yield replace(sample, share=1 / self._count)

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        self._pass_over_the_rest()
        stamp = self._archive.stamp_as_read(seen)
        return self._marked(stamp) if stamp else None

    def label(self, key: str) -> int:
        self._pass_over_the_rest()
        return self._archive.label(key)

    def caption(self, key: str) -> str | None:
        self._pass_over_the_rest()
        return self._archive.caption(key)

    def findings(self) -> Findings:
        self._pass_over_the_rest()
        return findings_of(self._archive)

    def _marked(self, stamp: Stamp) -> Stamp:
        """Change the digest, so that the cut shard's table is never mistaken for the full one."""
        return stamp._replace(digest=digest_json([stamp.digest, self._count]))

    def _pass_over_the_rest(self) -> None:
        """Drain the archive without decoding, since its labels and captions may come last."""
        skip_contents(self._archive)
        deque(self._unread, maxlen=0)
