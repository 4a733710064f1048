"""The first stage of a pass: shards to batches of arrays, and a sample table for each shard."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from latent_assets.errors import LatentAssetsError, RunError, SourceError
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.decoders import Decoders
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.recollection import Recollection
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Loaded
from latent_assets.store import EarlierRows, SampleTable

_ROWS_BETWEEN_REPORTS = 64


@dataclass
class Batch:
    """Consecutive rows of a shard."""

    task: Task
    earlier: dict[Output, EarlierRows]
    hashes: list[str] = field(default_factory=list)
    lacking: list[Loaded] = field(default_factory=list)
    """The rows that some column lacks. All of one shape: padding a clip would change its values."""
    share: float = 0.0


class ShardEnd(NamedTuple):
    """Follows the batches of every task."""

    task: Task
    outcome: SampleTable | LatentAssetsError


def read_shards(
    job: Job, tasks: Iterable[Task], decoders: Decoders, batch_size: int
) -> Generator[Batch | ShardEnd, None, None]:
    for task in tasks:
        try:
            yield ShardEnd(task, (yield from _read_shard(job, task, decoders, batch_size)))
        except SourceError as error:
            yield ShardEnd(task, error)


def _read_shard(
    job: Job, task: Task, decoders: Decoders, batch_size: int
) -> Generator[Batch, None, SampleTable | LatentAssetsError]:
    source = job.source(task.shard)
    stamp = source.stamp()
    known = Recollection(job, task)
    earlier = {o: EarlierRows(job.ledger, o.column, task.shard) for o in task.outputs}
    rows: list[Loaded] = []
    rejects: dict[str, str] = {}
    batch = Batch(task, earlier)
    samples, sharing = job.timings.timing_each("read", source.samples()), decoders.workers or 1

    for loaded in decoders.load(known.request(sample, earlier.values()) for sample in samples):
        job.timings.add("read", loaded.seconds_reading / sharing)
        job.timings.add("decode", loaded.seconds_decoding / sharing)
        if task.failed.is_set():
            return RunError("a later stage failed")
        if loaded.rejection:
            rejects[loaded.key] = loaded.rejection
            continue
        would_differ = loaded.would_differ if loaded.arrays else known.would_differ.get(loaded.key)
        rows.append(loaded._replace(arrays=None, would_differ=would_differ))
        if not all(loaded.hash in column for column in earlier.values()):
            if batch.lacking and _shapes(loaded) != _shapes(batch.lacking[0]):
                yield batch
                batch = Batch(task, earlier)
            batch.lacking.append(loaded)
        batch.hashes.append(loaded.hash)
        batch.share += loaded.share
        is_idle = not batch.lacking and len(batch.hashes) == _ROWS_BETWEEN_REPORTS
        if is_idle or len(batch.lacking) == batch_size:
            yield batch
            batch = Batch(task, earlier)
    if batch.hashes:
        yield batch

    # A file that changed meanwhile could get its old stamp back, which must then vouch for nothing.
    is_steady = source.stamp() == stamp
    return SampleTable(
        keys=[row.key for row in rows],
        labels=[source.label(row.key) for row in rows],
        hashes=[row.hash for row in rows],
        rejects=rejects,
        stamp=stamp.digest if is_steady else "",
        file_stamps=[row.stamp for row in rows] if is_steady else [],
        decode=job.loader.criteria,
        decoders=job.decoders,
        would_differ={row.key: row.would_differ for row in rows if row.would_differ},
    )


def _shapes(sample: Loaded) -> list[tuple[int, ...]]:
    return [array.shape for array in (sample.arrays or {}).values()]
