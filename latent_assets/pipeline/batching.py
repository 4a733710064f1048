"""Gathers a shard's rows into batches, each of one shape."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.tasks import Task
from latent_assets.pipeline.worker import Loaded
from latent_assets.store import EarlierRows

_ROWS_BETWEEN_REPORTS = 64
MAX_WAITING_BYTES = 2**30


@dataclass
class Batch:
    """Consecutive rows of one bucket of a shard. Without buckets, all rows are of one."""

    task: Task
    earlier: dict[Output, EarlierRows]
    rows: list[int] = field(default_factory=list)
    hashes: list[str] = field(default_factory=list)
    lacking: list[Loaded] = field(default_factory=list)
    """The rows that some column lacks. All of one shape: padding a clip would change its values."""
    share: float = 0.0


class Batcher:
    """A bucket's rows wait until they fill a batch, or until too many bytes are waiting."""

    def __init__(self, task: Task, earlier: dict[Output, EarlierRows], batch_size: int) -> None:
        self._task = task
        self._earlier = earlier
        self._batch_size = batch_size
        self._waiting: dict[Hashable, Batch] = {}
        self._bytes: dict[Hashable, int] = {}

    def add(self, row: int, sample: Loaded) -> Iterator[Batch]:
        bucket = sample.frame and (sample.frame.height, sample.frame.width)
        is_lacking = not all(sample.hash in column for column in self._earlier.values())
        others = self._waiting[bucket].lacking if bucket in self._waiting else []
        if is_lacking and others and _shapes(sample) != _shapes(others[0]):
            yield self._take(bucket)
        if bucket not in self._waiting:
            self._waiting[bucket], self._bytes[bucket] = Batch(self._task, self._earlier), 0
        batch = self._waiting[bucket]
        batch.rows.append(row)
        batch.hashes.append(sample.hash)
        batch.share += sample.share
        if is_lacking:
            batch.lacking.append(sample)
            self._bytes[bucket] += sum(array.nbytes for array in (sample.arrays or {}).values())
        is_idle = not batch.lacking and len(batch.rows) == _ROWS_BETWEEN_REPORTS
        if is_idle or len(batch.lacking) == self._batch_size:
            yield self._take(bucket)
        elif bucket and sum(self._bytes.values()) > MAX_WAITING_BYTES:
            yield self._take(max(self._bytes, key=self._bytes.__getitem__))

    def rest(self) -> Iterator[Batch]:
        return map(self._take, list(self._waiting))

    def _take(self, bucket: Hashable) -> Batch:
        del self._bytes[bucket]
        return self._waiting.pop(bucket)


def _shapes(sample: Loaded) -> list[tuple[int, ...]]:
    return [array.shape for array in (sample.arrays or {}).values()]
