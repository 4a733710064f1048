"""An epoch's batches for a dataset of several shapes, each batch of one."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

logger = logging.getLogger(__name__)


def buckets_of(dataset: Any) -> NDArray[np.int64] | None:
    """A number for each item's shape, also through a `Subset` or a `ConcatDataset`."""
    if isinstance(dataset, Subset):
        inner = buckets_of(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices, np.int64)]
    if parts := getattr(dataset, "datasets", None):
        if all(buckets_of(part) is None for part in parts):
            return None
        return np.concatenate(list(map(_shapes_of, parts)))
    if hasattr(dataset, "dataset") and len(dataset) == len(dataset.dataset):
        return buckets_of(dataset.dataset)
    return dataset.shapes() if getattr(dataset, "has_buckets", False) else None


def _shapes_of(dataset: Any) -> NDArray[np.int64]:
    if (found := buckets_of(dataset)) is not None:
        return found
    return dataset.shapes() if hasattr(dataset, "shapes") else np.zeros(len(dataset), np.int64)


class BucketBatches:
    """The batches' sizes are the same in every epoch. Their members and their order are not."""

    def __init__(
        self, buckets: NDArray[np.int64], batch_size: int, keeps_rest: bool, multiple_of: int
    ) -> None:
        """To reach a multiple of `multiple_of` batches, the largest are split."""
        _, self._buckets, counts = np.unique(buckets, return_inverse=True, return_counts=True)
        starts = np.cumsum(counts) - counts
        ends = starts + (counts if keeps_rest else counts - counts % batch_size)
        self._spans = [
            range(first, min(first + batch_size, end))
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
            for first in range(start, end, batch_size)
        ]
        while len(self._spans) % multiple_of:
            if len(largest := max(reversed(self._spans), key=len)) == 1:
                raise ValueError(
                    f"{len(buckets)} samples cannot give {multiple_of} ranks equally many batches. "
                    "Use tail='drop', or 'uneven' if the ranks do not wait for each other."
                )
            at, half = self._spans.index(largest), len(largest) // 2
            self._spans[at : at + 1] = largest[:half], largest[half:]
        if self._spans and (never := counts[starts == ends]).size:
            logger.warning(
                "%d samples are in %d buckets that cannot fill a batch of %d, so they are never "
                "drawn. Use tail='keep', or fewer buckets.",
                *(never.sum(), never.size, batch_size),
            )

    def __len__(self) -> int:
        return len(self._spans)

    def of(
        self, order: NDArray[np.int64], batch_order: NDArray[np.int64]
    ) -> list[NDArray[np.int64]]:
        """Each bucket's samples are taken in `order`."""
        grouped = order[np.argsort(self._buckets[order], kind="stable")]
        spans = map(self._spans.__getitem__, batch_order.tolist())
        return [grouped[span.start : span.stop] for span in spans]
