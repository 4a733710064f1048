"""A file is read and decoded only if it looks changed, or if some column lacks one of its rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from latent_assets.media import Arrays, CropBox
from latent_assets.media.contract import Decoded
from latent_assets.media.loading import DecodeRequest, LoadedSample
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.sources import Sample, without_inodes
from latent_assets.store import EarlierRows, SampleTable

NO_ARRAYS: Arrays = {}  # The rows share this dict, since an archive may have millions.


class KnownFiles:
    """A shard's earlier sample tables tell which of its files need no reading or decoding."""

    def __init__(self, prepared: PreparedRecipe, shard: str, rehash: bool) -> None:
        self._timings = prepared.timings
        self._checks_inodes = prepared.recipe.check_inodes
        self._inputs_with_buckets = set(prepared.recipe.inputs_with_buckets)
        self._last_seen: dict[str, tuple[str, str]] = {}
        """Each file had this stamp and this hash when it was last read."""
        self._accepted: SampleTable | None = None
        """The files in this table are known to decode."""
        self._rows: dict[str, list[int]] = defaultdict(list)
        """Each of those files has these rows. Only a video can have several."""
        tables = (table.record for table in prepared.ledger.tables(shard).usable())
        if not (newest := next(tables, None)):
            return
        # Trust only the newest table's stamp-to-hash map, as a rehash may disprove older ones.
        if newest.file_stamps and not rehash:
            seen = zip(newest.file_stamps, newest.file_hashes or newest.hashes, strict=True)
            self._last_seen = dict(zip(newest.files, seen, strict=True))
        for table in chain([newest], tables):
            if prepared.loader.accepts_what_passed(table.decode):
                self._accepted = table
                for row, file in enumerate(table.files):
                    if file not in table.rejects:  # A video may be damaged after some clips.
                        self._rows[file].append(row)
                break

    def load(
        self,
        samples: Iterable[Sample],
        columns: Mapping[ColumnProducer, EarlierRows],
        pool: DecodePool,
    ) -> Iterator[LoadedSample]:
        """Yield each row, but have the pool read and decode only what these columns need."""
        timings, workers = self._timings, pool.workers or 1
        listed = timings.timing_each("read", samples)
        inputs = [(producer.column.input, rows) for producer, rows in columns.items()]
        for loaded in pool.load(self._request(sample, inputs) for sample in listed):
            timings.add("read", loaded.seconds_reading / workers)
            timings.add("decode", loaded.seconds_decoding / workers)
            if loaded.is_known:
                yield from (self._completed(loaded, row) for row in self._rows[loaded.key])
            else:
                yield loaded

    def _request(
        self, sample: Sample, inputs: list[tuple[str, EarlierRows]]
    ) -> DecodeRequest | LoadedSample:
        """Return a decode request, or a finished result if the file need not be read at all."""
        table, rows = self._accepted, self._rows.get(sample.key)
        if not (table and rows):
            return DecodeRequest(sample)
        content = (table.file_hashes or table.hashes)[rows[0]]
        lacking = {
            name
            for name, earlier in inputs
            if not all(table.hashes_of(name)[row] in earlier for row in rows)
        }
        if lacking:
            return DecodeRequest(sample, content, lacking)
        stamp, content_then = self._last_seen.get(sample.key, ("", ""))
        if content_then == content and self._are_alike(stamp, sample.stamp):
            return LoadedSample.of(sample, is_known=True)
        return DecodeRequest(sample, content)

    def _completed(self, sample: LoadedSample, row: int) -> LoadedSample:
        """Fill in one row of a known file from the earlier table, as not all of it was decoded."""
        table, views = self._accepted, dict(sample.other_views)
        assert table
        for name in self._inputs_with_buckets.intersection(table.view_frames) - views.keys():
            views[name] = Decoded(NO_ARRAYS, frame=CropBox(*table.view_frames[name][row]))
        for name in table.partner_hashes.keys() - views.keys():
            views[name] = Decoded(NO_ARRAYS)
        key = table.keys[row]
        return sample._replace(
            share=sample.share / len(self._rows[sample.key]),
            hash=table.hashes[row],
            file_hash=table.file_hashes[row] if table.file_hashes else "",
            partner_hashes={name: hashes[row] for name, hashes in table.partner_hashes.items()},
            other_views=views or sample.other_views,
            would_differ=table.would_differ.get(sample.key),
            crop_box=CropBox(*table.frames[row]) if table.frames else None,
            clip_seconds=table.seconds[row] if table.seconds else None,
            start=None if key == sample.key else int(key.rpartition("#")[2]),
            clip_frames=table.clip_frames[row] if table.clip_frames else None,
        )

    def _are_alike(self, stamp: str, other: str) -> bool:
        if self._checks_inodes:
            return stamp == other
        return without_inodes(stamp) == without_inodes(other)
