"""The read stage turns each shard into batches of decoded samples, and ends it with a sample table.

Each view and each partner has batches of its own, which differ in size and in their buckets.
Batches of captions follow those of the samples, since an archive's captions may come last.
"""

from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping
from functools import partial

from latent_assets.conventions import MAIN_VIEW, is_partner
from latent_assets.errors import LatentAssetsError, RunError, SourceError
from latent_assets.media.loading import LoadedSample
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer
from latent_assets.pipeline.columns.model_pool import BATCH_SIZE_WITHOUT_MODELS
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import RecheckTask, Task, WriteTask, current_table
from latent_assets.pipeline.stages.captions import caption_batches
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.known_files import NO_ARRAYS, KnownFiles
from latent_assets.sources import ShardSource, findings_of
from latent_assets.store import EarlierRows, SampleTable, clip_key

MAX_WAITING_BYTES = 2**30
_ROWS_BETWEEN_REPORTS = 64

_Earlier = dict[ColumnProducer, EarlierRows]

ShardEnd = SampleTable | LatentAssetsError
"""The batches of every task are followed by the shard's table, or by the reason for its failure."""


def read_shards(
    prepared: PreparedRecipe,
    tasks: Iterable[Task],
    pool: DecodePool,
    batch_sizes: Mapping[str, int],
) -> Generator[tuple[Task, Batch | ShardEnd], None, None]:
    """Read the tasks' shards. `batch_sizes` has a size for each input on which a model will run."""
    for task in tasks:
        try:
            for item in _read_shard(prepared, task, pool, batch_sizes):
                yield task, item
        except SourceError as error:
            yield task, error


def _read_shard(
    prepared: PreparedRecipe, task: Task, pool: DecodePool, batch_sizes: Mapping[str, int]
) -> Iterator[Batch | ShardEnd]:
    source = prepared.source(task.shard)
    # A task that was sent to a worker has no statuses, so the worker checks the files itself.
    stamp = task.stamp if task.stamp.statuses else source.stamp()
    of_samples: _Earlier = {}
    of_captions: _Earlier = {}
    for producer in task.producers if isinstance(task, WriteTask) else ():
        columns = of_captions if producer.reads_captions else of_samples
        columns[producer] = prepared.earlier_rows(producer, task.shard)
    # The sample table holds the captions, so a task with only text columns need not read files.
    if of_captions and not of_samples and (found := current_table(prepared, task.shard, stamp)):
        table, reads_files = found.record, False
    else:
        known = KnownFiles(prepared, task.shard, isinstance(task, RecheckTask) and task.rehash)
        batchers = _batchers_by_input(of_samples, batch_sizes)
        rows: list[LoadedSample] = []
        rejects: list[LoadedSample] = []
        for sample in known.load(source.samples(stamp), of_samples, pool):
            if task.failed.is_set():
                yield RunError("a later stage failed")
                return
            if sample.rejection:
                rejects.append(sample)
            else:
                key = clip_key(sample.key, sample.start)
                named = sample if key == sample.key else sample._replace(key=key)
                for view, batcher in batchers.items():
                    yield from batcher.add(len(rows), named.in_view(view))
                rows.append(_without_arrays(sample))
        for batcher in batchers.values():
            yield from batcher.rest()
        table, reads_files = _sample_table(prepared, source, rows, rejects), True
    open_source = partial(prepared.source, task.shard)
    yield from caption_batches(table, of_captions, open_source, pool, not reads_files)
    yield table


def _batchers_by_input(earlier: _Earlier, batch_sizes: Mapping[str, int]) -> dict[str, "_Batcher"]:
    """Return a batcher for each input that has columns to fill. A recheck gets one too."""
    views = list(dict.fromkeys(producer.column.input for producer in earlier)) or [MAIN_VIEW]
    return {
        view: _Batcher(
            {producer: rows for producer, rows in earlier.items() if producer.column.input == view},
            batch_sizes.get(view, BATCH_SIZE_WITHOUT_MODELS),
            max_waiting_bytes=MAX_WAITING_BYTES // len(views),
            repeats_samples=view != views[0],
        )
        for view in views
    }


def _without_arrays(sample: LoadedSample) -> LoadedSample:
    if sample.other_views:
        views = {v: found._replace(arrays=NO_ARRAYS) for v, found in sample.other_views.items()}
        sample = sample._replace(other_views=views)
    return sample._replace(arrays=NO_ARRAYS)


def _crop_boxes(rows: list[LoadedSample], view: str) -> list[list[int]]:
    boxes = (row.in_view(view).crop_box for row in rows)
    return [list(box) for box in boxes if box]


def _sample_table(
    prepared: PreparedRecipe,
    source: ShardSource,
    rows: list[LoadedSample],
    rejects: list[LoadedSample],
) -> SampleTable:
    # If a file changed during the read, record no stamp, since the old stamp might match again.
    stamp = source.stamp_as_read({sample.key: sample.stamp for sample in rows + rejects})
    captions = [source.caption(row.key) for row in rows]
    findings = findings_of(source)
    frames = {name: _crop_boxes(rows, name) for name in prepared.recipe.inputs_with_buckets}
    further = [findings.further_captions.get(row.key, []) for row in rows]
    partners = filter(is_partner, prepared.recipe.by_input())
    return SampleTable(
        keys=[clip_key(row.key, row.start) for row in rows],
        labels=[source.label(row.key) for row in rows],
        hashes=[row.hash for row in rows],
        rejects={sample.key: str(sample.rejection) for sample in rejects},
        stamp=stamp.digest if stamp else "",
        inodes=stamp.inodes if stamp else "",
        file_stamps=[row.stamp for row in rows] if stamp else [],
        decode=prepared.loader.criteria,
        decoders=prepared.decoder_versions,
        would_differ={row.key: row.would_differ for row in rows if row.would_differ},
        captions=captions if any(captions) else [],
        further_captions=further if any(further) else [],
        repeats=[findings.repeats.get(row.key, 1) for row in rows] if findings.repeats else [],
        partner_hashes={name: [row.partner_hashes[name] for row in rows] for name in partners},
        file_hashes=[row.file_hash for row in rows if row.file_hash],
        clip_frames=[row.clip_frames for row in rows if row.clip_frames],
        frames=frames.pop(MAIN_VIEW, []),
        view_frames=frames,
        seconds=[row.clip_seconds for row in rows if row.clip_seconds],
        doubts=findings.doubts,
        ranked_classes=findings.ranked_classes,
        stated_classes=findings.stated_classes,
    )


class _Batcher:
    """The batcher buffers rows by aspect bucket, until a batch is full or memory hits its cap."""

    def __init__(
        self, earlier: _Earlier, batch_size: int, max_waiting_bytes: int, repeats_samples: bool
    ) -> None:
        self._earlier = earlier
        self._batch_size = batch_size
        self._max_bytes = max_waiting_bytes
        self._repeats_samples = repeats_samples
        self._waiting: dict[Hashable, Batch] = {}

    def add(self, row: int, sample: LoadedSample) -> Iterator[Batch]:
        box = sample.crop_box
        bucket = box and (box.height, box.width, sample.clip_frames)
        if bucket in self._waiting and not self._waiting[bucket].fits(sample):
            yield self._waiting.pop(bucket)
        if bucket not in self._waiting:
            self._waiting[bucket] = Batch(self._earlier, repeats_samples=self._repeats_samples)
        batch = self._waiting[bucket]
        batch.add(row, sample)
        # Flush a batch that needs no model regularly, so that the progress bar keeps moving.
        is_idle = not batch.lacking and len(batch.rows) == _ROWS_BETWEEN_REPORTS
        if is_idle or len(batch.lacking) == self._batch_size:
            yield self._waiting.pop(bucket)
        elif bucket and sum(each.bytes for each in self._waiting.values()) > self._max_bytes:
            yield self._waiting.pop(max(self._waiting, key=lambda key: self._waiting[key].bytes))

    def rest(self) -> Iterator[Batch]:
        return map(self._waiting.pop, list(self._waiting))
