"""The first stage of a pass: shards to batches of arrays, and a sample table for each shard."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from latent_assets.errors import SourceError
from latent_assets.media import Arrays
from latent_assets.pipeline.decoders import Decoders
from latent_assets.pipeline.job import Job
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Loaded, Request
from latent_assets.store import SampleTable


class Batch(NamedTuple):
    task: Task
    keys: list[str]
    samples: list[Arrays]
    """All of one shape: padding a clip would change its values."""
    share: float


class ShardEnd(NamedTuple):
    """Follows the batches of every task."""

    outcome: SampleTable | SourceError


def read_shards(
    job: Job, tasks: Iterable[Task], decoders: Decoders, batch_size: int
) -> Generator[Batch | ShardEnd, None, None]:
    for task in tasks:
        try:
            table = yield from _read_shard(job, task, decoders, batch_size)
        except SourceError as error:
            yield ShardEnd(error)
        else:
            yield ShardEnd(table)


def _read_shard(
    job: Job, task: Task, decoders: Decoders, batch_size: int
) -> Generator[Batch, None, SampleTable]:
    source = job.source(task.shard)
    known: dict[str, str] = {}
    earlier = job.ledger.tables(task.shard).newest() if task.is_recheck else None
    if earlier and earlier.record.decode == job.loader.criteria:
        known = dict(zip(earlier.record.keys, earlier.record.hashes, strict=True))

    hashes: dict[str, str] = {}
    rejects: dict[str, str] = {}
    waiting: list[Loaded] = []
    for loaded in decoders.load(Request(s, known.get(s.key)) for s in source.samples()):
        if loaded.rejection:
            rejects[loaded.key] = loaded.rejection
            continue
        hashes[loaded.key] = loaded.hash
        if not task.outputs:
            loaded = loaded._replace(arrays=None)  # only its verdict was wanted
        if waiting and _shapes(loaded) != _shapes(waiting[0]):
            yield _batch(task, waiting)
            waiting = []
        waiting.append(loaded)
        if len(waiting) == batch_size:
            yield _batch(task, waiting)
            waiting = []
    if waiting:
        yield _batch(task, waiting)

    return SampleTable(
        keys=list(hashes),
        labels=[source.label(key) for key in hashes],
        hashes=list(hashes.values()),
        rejects=rejects,
        stamp=task.stamp.digest,
        decode=job.loader.criteria,
        decoders=job.loader.decoders(),
    )


def _shapes(sample: Loaded) -> list[tuple[int, ...]]:
    return [array.shape for array in (sample.arrays or {}).values()]


def _batch(task: Task, samples: list[Loaded]) -> Batch:
    return Batch(
        task,
        keys=[sample.key for sample in samples],
        samples=[sample.arrays for sample in samples if sample.arrays],
        share=sum(sample.share for sample in samples),
    )
