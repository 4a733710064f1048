"""The first stage of a pass: shards to batches of arrays, and a sample table for each shard."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from latent_assets.errors import LatentAssetsError, RunError, SourceError
from latent_assets.pipeline.batching import Batch, Batcher
from latent_assets.pipeline.decoders import DecodePool
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.recollection import KnownFiles
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Loaded
from latent_assets.store import SampleTable


class ShardEnd(NamedTuple):
    """Follows the batches of every task."""

    task: Task
    outcome: SampleTable | LatentAssetsError


def read_shards(
    prepared: PreparedRecipe, tasks: Iterable[Task], decoders: DecodePool, batch_size: int
) -> Generator[Batch | ShardEnd, None, None]:
    for task in tasks:
        try:
            yield ShardEnd(task, (yield from _read_shard(prepared, task, decoders, batch_size)))
        except SourceError as error:
            yield ShardEnd(task, error)


def _read_shard(
    prepared: PreparedRecipe, task: Task, decoders: DecodePool, batch_size: int
) -> Generator[Batch, None, SampleTable | LatentAssetsError]:
    source = prepared.source(task.shard)
    stamp = task.stamp or source.stamp()
    of_samples = [output for output in task.outputs if not output.column.is_of_captions]
    # The captions are in the sample table, so their columns alone need no second reading.
    if task.outputs and not of_samples and (current := prepared.current_table(task.shard, stamp)):
        return current.record
    known = KnownFiles(prepared, task)
    earlier = {o: prepared.earlier_rows(o, task.shard) for o in of_samples}
    rows: list[Loaded] = []
    rejects: dict[str, str] = {}
    seen: dict[str, str] = {}
    batcher = Batcher(task, earlier, batch_size)
    samples, sharing = (
        prepared.timings.timing_each("read", source.samples(stamp)),
        decoders.workers or 1,
    )

    for loaded in decoders.load(known.request(sample, earlier.values()) for sample in samples):
        prepared.timings.add("read", loaded.seconds_reading / sharing)
        prepared.timings.add("decode", loaded.seconds_decoding / sharing)
        if task.failed.is_set():
            return RunError("a later stage failed")
        seen[loaded.key] = loaded.stamp
        if loaded.rejection:
            rejects[loaded.key] = loaded.rejection
            continue
        loaded = known.completed(loaded)
        yield from batcher.add(len(rows), loaded)
        rows.append(loaded._replace(arrays=None))
    yield from batcher.rest()

    # A file that changed meanwhile could get its old stamp back, which must then vouch for nothing.
    steady = source.stamp_as_read(seen)
    captions = [source.caption(row.key) for row in rows]
    return SampleTable(
        keys=[row.key for row in rows],
        labels=[source.label(row.key) for row in rows],
        hashes=[row.hash for row in rows],
        rejects=rejects,
        stamp=steady.digest if steady else "",
        inodes=steady.inodes if steady else "",
        file_stamps=[row.stamp for row in rows] if steady else [],
        decode=prepared.loader.criteria,
        decoders=prepared.decoders,
        would_differ={row.key: row.would_differ for row in rows if row.would_differ},
        captions=captions if any(captions) else [],
        frames=[list(row.frame) for row in rows if row.frame],
        seconds=[row.clip_seconds for row in rows if row.clip_seconds],
    )
