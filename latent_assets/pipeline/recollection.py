"""What a shard's earlier sample tables say of its files, so that few need reading or decoding."""

from collections.abc import Collection
from itertools import chain

from latent_assets.media import CropBox
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Loaded, Request
from latent_assets.sources import Sample, without_inodes
from latent_assets.store import EarlierRows


class KnownFiles:
    def __init__(self, prepared: PreparedRecipe, task: Task) -> None:
        self._checks_inodes = prepared.recipe.check_inodes
        self._accepted: dict[str, str] = {}
        """By key: a content that is known to decode."""
        self._last_seen: dict[str, tuple[str, str]] = {}
        """By key: the stamp and the content."""
        self._would_differ: dict[str, str] = {}
        self._frames: dict[str, list[int]] = {}
        self._seconds: dict[str, float] = {}

        tables = (table.record for table in prepared.ledger.tables(task.shard).usable())
        if not (newest := next(tables, None)):
            return
        # Only the newest ties stamps to contents: a rehash may have proved an older one wrong.
        if newest.file_stamps and not task.rehash:
            seen = zip(newest.file_stamps, newest.hashes, strict=True)
            self._last_seen = dict(zip(newest.keys, seen, strict=True))
        for table in chain([newest], tables):
            if prepared.loader.accepts_what_passed(table.decode):
                self._accepted = dict(zip(table.keys, table.hashes, strict=True))
                self._would_differ = table.would_differ
                self._frames = dict(zip(table.keys, table.frames, strict=False))
                self._seconds = dict(zip(table.keys, table.seconds, strict=False))
                break

    def request(self, sample: Sample, columns: Collection[EarlierRows]) -> Request | Loaded:
        """What a worker has to do for these columns to get the sample, or the result itself."""
        content = self._accepted.get(sample.key)
        if content is None or not all(content in column for column in columns):
            return Request(sample, None)
        stamp, content_then = self._last_seen.get(sample.key, ("", ""))
        if content_then == content and self._are_alike(stamp, sample.stamp):
            return Loaded.of(sample, hash=content)
        return Request(sample, content)

    def completed(self, sample: Loaded) -> Loaded:
        """With what decoding would have told, if it was not decoded."""
        if sample.arrays:
            return sample
        frame = self._frames.get(sample.key)
        return sample._replace(
            would_differ=self._would_differ.get(sample.key),
            frame=CropBox(*frame) if frame else None,
            clip_seconds=self._seconds.get(sample.key),
        )

    def _are_alike(self, stamp: str, other: str) -> bool:
        if self._checks_inodes:
            return stamp == other
        return without_inodes(stamp) == without_inodes(other)
