"""This module shuffles an epoch, cuts it into batches, and shares the batches among the ranks.

An epoch is one order of samples, which does not depend on the number of ranks. A position counts
the samples of that order which all ranks together have used, and a span is a range of positions.
`LatentLoader` uses `Schedule`. `ResumableSampler` uses `permutation`, `share_of` and
`BucketBatches` directly.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from latent_assets.errors import get_logger
from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.training.weights import WeightedDraws
from latent_assets.training.wrappers import batch_sizes_of, buckets_of, weights_of

logger = get_logger(__name__)

Step = list[range]
"""A step holds each rank's batch, as a span."""


def permutation(count: int, shuffle: bool, seed: int, epoch: int, *salt: str) -> NDArray[np.int64]:
    """Return an order of `range(count)` that depends on the arguments alone."""
    if not shuffle:
        return np.arange(count)
    # numpy promises to keep a bit generator's stream, but not that of its own `permutation`.
    generator = np.random.PCG64(int(digest_json([seed, epoch, *salt]), 16))
    return np.argsort(generator.random_raw(count), kind="stable")


def torch_seed(*numbers: int) -> int:
    return int(digest_json(numbers), 16) % 2**63


def share_of(span: range, rank: int, world_size: int) -> range:
    """Return a rank's part of a span. The first ranks get one more if it does not divide evenly."""
    each, extra = divmod(len(span), world_size)
    first = span.start + rank * each + min(rank, extra)
    return range(first, first + each + (rank < extra))


def _split_to_multiple(spans: list[range], multiple: int) -> bool:
    """Halve the largest spans in place until `multiple` divides their count, or return False."""
    while len(spans) % multiple:
        largest = max(reversed(spans), key=len)
        if len(largest) == 1:
            return False
        at, half = spans.index(largest), len(largest) // 2
        spans[at : at + 1] = largest[:half], largest[half:]
    return True


class BucketBatches:
    """This class fixes the sizes of each bucket's batches. `fill` assigns each epoch's samples."""

    def __init__(
        self,
        buckets: NDArray[np.int64],
        batch_size: int | NDArray[np.int64],
        drop_last: bool,
        multiple_of: int = 1,
    ) -> None:
        """Plan the batches, and split the largest until `multiple_of` divides their count.

        `batch_size` may have a number for each sample, which is the same throughout a bucket.
        """
        _, self._buckets, counts = np.unique(buckets, return_inverse=True, return_counts=True)
        sizes = np.empty_like(counts)
        sizes[self._buckets] = batch_size
        starts = np.cumsum(counts) - counts
        ends = starts + (counts - counts % sizes if drop_last else counts)
        self._spans = [
            range(first, min(first + size, end))
            for start, end, size in np.column_stack([starts, ends, sizes]).tolist()
            for first in range(start, end, size)
        ]
        if not _split_to_multiple(self._spans, multiple_of):
            raise ValueError(
                f"{len(buckets)} samples cannot give {multiple_of} ranks equally many batches. "
                "Use tail='drop', or 'uneven' if the ranks do not wait for each other."
            )
        if self._spans and (unused := counts[starts == ends]).size:
            logger.warning(
                "%d samples are in %d buckets that cannot fill a batch of %d, so they are never "
                "drawn. Use fewer buckets, or keep the rest with a loader's drop_last=False or a "
                "sampler's tail='keep'.",
                *(unused.sum(), unused.size, sizes[starts == ends].max()),
            )

    def __len__(self) -> int:
        return len(self._spans)

    def fill(
        self, order: NDArray[np.int64], batch_order: NDArray[np.int64]
    ) -> list[NDArray[np.int64]]:
        """Return the batches in `batch_order`, filled with each bucket's samples in `order`."""
        grouped = order[np.argsort(self._buckets[order], kind="stable")]
        spans = (self._spans[n] for n in batch_order.tolist())
        return [grouped[span.start : span.stop] for span in spans]


class Epoch(NamedTuple):
    number: int
    order: NDArray[np.int64]
    batches: list[range] | None
    """With buckets, each of these spans of the order is a batch of samples of one shape."""


@dataclass(eq=False)
class Schedule:
    """A schedule gives the order and the steps of any epoch, from a loader's arguments."""

    dataset: Any
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool
    sampler: Iterable[int] | None
    batch_size_by_frames: dict[int, int]

    def __post_init__(self) -> None:
        by_frames = self.batch_size_by_frames
        self._buckets = buckets_of(self.dataset, max([self.batch_size, *by_frames.values()]))
        self._batch_sizes = None
        if by_frames:
            self._batch_sizes = batch_sizes_of(self.dataset, self.batch_size, by_frames)
        self._bucketed: BucketBatches | None = None
        self._lengths: dict[tuple[int, int, bool], int] = {}
        self.samples = len(self.dataset)
        """An epoch draws this many samples, which is also the position at its end."""
        self.settings: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle}
        """These settings decide the order, together with the dataset."""
        self._weighted: WeightedDraws | None = None
        if self.sampler is not None:
            first = _check_sampler(self.sampler, self.seed, len(self.dataset))
            self.samples, self.settings["sampler"] = len(first), digest_bytes(first.tobytes())
        elif (weights := weights_of(self.dataset)) is not None:
            cycles = permutation(self.samples, True, self.seed, 0, "cycles")
            self._weighted = WeightedDraws(weights, self._buckets, cycles)
            self.samples, self.settings["weights"] = len(self._weighted), weights.describe()
        if self._buckets is not None:
            self.settings["buckets"] = digest_bytes(self._buckets.tobytes())
            self.settings |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
        if by_frames:
            # A state may be saved as JSON, which would turn a dictionary's keys into text.
            self.settings["batch_size_by_frames"] = str(dict(sorted(by_frames.items())))

    def epoch(self, number: int) -> Epoch:
        """Arrange an epoch. It is not cached, because a sampler's weights may change meanwhile."""
        members, places = self._draw(number)
        if self._buckets is None:
            return Epoch(number, members[places], None)
        # Without a sampler, each place has the same bucket in every epoch.
        if self._bucketed is None or self.sampler is not None:
            sizes = self.batch_size if self._batch_sizes is None else self._batch_sizes[members]
            self._bucketed = BucketBatches(self._buckets[members], sizes, self.drop_last)
        batch_order = permutation(len(self._bucketed), self.shuffle, self.seed, number, "batches")
        batches = self._bucketed.fill(places, batch_order)
        order = members[np.concatenate(batches)] if batches else members[:0]
        bounds = accumulate(map(len, batches), initial=0)
        return Epoch(number, order, [range(start, stop) for start, stop in pairwise(bounds)])

    def _draw(self, number: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the indices that an epoch draws, and their order as places among those."""
        if self.sampler is not None:
            order = _run_sampler(self.sampler, self.seed, number)
            if len(order) != self.samples:
                raise ValueError(
                    f"the sampler gave {len(order)} indices for epoch {number}, but "
                    f"{self.samples} for epoch 0. Use a sampler that gives every epoch as many."
                )
            members = np.sort(order)
            return members, np.searchsorted(members, order)
        places = permutation(self.samples, self.shuffle, self.seed, number)
        if self._weighted is None:
            return np.arange(self.samples), places
        # An evaluation has no shuffle, and must see the same samples each time.
        return self._weighted.of_epoch(number if self.shuffle else 0), places

    def length(self, number: int, world_size: int, equal_sizes: bool) -> int:
        """Return the number of an epoch's steps. It varies only with a sampler and buckets."""
        varies = self.sampler is not None and self._buckets is not None
        key = number if varies else 0, world_size, equal_sizes
        if key not in self._lengths:
            self._lengths[key] = len(self.steps(self.epoch(number), 0, world_size, equal_sizes))
        return self._lengths[key]

    def steps(self, epoch: Epoch, position: int, world_size: int, equal_sizes: bool) -> list[Step]:
        """Return the steps from this position on. Spans past the order's end wrap around.

        `equal_sizes` pads the ranks' last batches to one size, unless there are buckets.
        """
        whole = self._cut(epoch, 0, world_size, equal_sizes)
        if not whole:
            raise ValueError(
                f"{self.samples} samples do not fill one step of {self.batch_size} on each of "
                f"{world_size} ranks. Lower batch_size, or use drop_last=False."
            )
        rest = [step for step in whole if step[0].start >= position]
        if rest and rest[0][0].start == position:
            return rest
        # The position was reached with another number of ranks, or with another batch size.
        return self._cut(epoch, position, world_size, equal_sizes)

    def _cut(self, epoch: Epoch, position: int, world_size: int, equal_sizes: bool) -> list[Step]:
        end, size = len(epoch.order), self.batch_size
        if epoch.batches is None:
            # Full batches come first, and then one step shares what is left among the ranks.
            left = max(end - position, 0) % (size * world_size)
            spans = [range(first, first + size) for first in range(position, end - left, size)]
            if not self.drop_last:
                last = range(end - left, end + (-left % world_size if equal_sizes else 0))
                spans += filter(None, (share_of(last, r, world_size) for r in range(world_size)))
        else:
            ahead = (span for span in epoch.batches if span.stop > position)
            spans = [range(max(span.start, position), span.stop) for span in ahead]
        if not self.drop_last and not _split_to_multiple(spans, world_size):
            # A rank without a batch would leave the others waiting for its gradients.
            spans += [range(end + n, end + n + 1) for n in range(-len(spans) % world_size)]
        firsts = range(0, len(spans) - world_size + 1, world_size)
        return [spans[first : first + world_size] for first in firsts]


def _run_sampler(sampler: Iterable[int], seed: int, epoch: int) -> NDArray[np.int64]:
    """Return a user's sampler's indices. Its torch generator is seeded, so that all ranks agree."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    generator = getattr(sampler, "generator", None) or torch.default_generator
    before = generator.get_state()
    generator.manual_seed(torch_seed(seed, epoch))
    try:
        return np.fromiter(sampler, np.int64)
    finally:
        generator.set_state(before)


def _check_sampler(sampler: Iterable[int], seed: int, rows: int) -> NDArray[np.int64]:
    """Return the sampler's indices for epoch 0, or raise if the loader cannot rely on it."""
    if isinstance(sampler, DistributedSampler):
        raise ValueError(
            "the sampler is a DistributedSampler, but a LatentLoader shares the samples among the "
            "ranks itself. Leave the sampler out, or give one that covers all ranks."
        )
    indices = _run_sampler(sampler, seed, 0)
    if not indices.size:
        raise ValueError("the sampler gives no indices, but an epoch needs at least one.")
    if not np.array_equal(indices, _run_sampler(sampler, seed, 0)):
        raise ValueError(
            f"the sampler, a {type(sampler).__name__}, gives other indices each time, so ranks and "
            "resumed runs would disagree. Let it draw with torch, or give it a `set_epoch` method."
        )
    if (outside := indices[(indices < 0) | (indices >= rows)]).size:
        raise ValueError(
            f"the sampler gives the index {outside[0]}, but the dataset's indices go from 0 to "
            f"{rows - 1}. Make the sampler for this dataset."
        )
    return indices
