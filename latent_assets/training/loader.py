"""`LatentLoader` gives a trainer its batches, and keeps its own epoch, rank and position."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from latent_assets.errors import get_logger
from latent_assets.training import frameworks
from latent_assets.training.collation import collate_with
from latent_assets.training.noise import Draws
from latent_assets.training.ordering import Epoch, Schedule, Step, torch_seed
from latent_assets.training.position import Pass, PositionTracker, find_mismatch, mismatch_error
from latent_assets.training.sampler import ResumableSampler
from latent_assets.training.wrappers import BatchReader, BatchRequest, contents_of, identity_of

logger = get_logger(__name__)


class LatentLoader(frameworks.AccelerateAwareLoader):
    """Each pass over this DataLoader is the next epoch, with a new order and new noise.

    All ranks share one shuffle, and each batch has samples of one shape. The loader needs no
    further call under torchrun, accelerate or Lightning, and resumes at the very batch.

    Args:
        dataset: A `LatentDataset`, a subset or a mixture, or any nesting of `Subset`,
            `ConcatDataset` and your own wrappers around those.
        batch_size: The number of samples in each rank's batch.
        batch_size_by_frames: Other batch sizes for video clips of some lengths, as in `{1: 16}`.
        num_workers: The number of processes that read batches. With 0, the caller reads them.
        seed: The seed of the order. It also changes the noise.
        shuffle: Whether each epoch has a new order, and not the dataset's.
        drop_last: Whether to leave out the samples that do not fill a batch on every rank.
        sampler: Each epoch's indices for all ranks together, such as a `WeightedRandomSampler`.
            A sampler takes the place of a mixture's weights.
        rank: This process's number. The default is that of the process group, or else `RANK`.
        world_size: The number of processes that share an epoch. Give it together with `rank`.
        strict_resume: Whether a state of other data or settings is an error. If not, the loader
            warns and starts the next epoch.
        **options: Further arguments of DataLoader, such as `pin_memory` and `collate_fn`.

    Raises:
        TypeError: The dataset has no indices.
        ValueError: An argument is out of range, or the sampler is not reproducible.

    Example:
        >>> loader = LatentLoader(LatentDataset("train.zarr"), batch_size=64, num_workers=4)
        >>> for epoch in range(loader.epoch, 10):
        ...     for batch in loader:
        ...         train_step(batch["latents"], batch["label"])
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int = 1,
        *,
        batch_size_by_frames: Mapping[int, int] | None = None,
        num_workers: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        strict_resume: bool = True,
        **options: Any,
    ) -> None:
        _check_data(dataset, sampler)
        _check_options(batch_size, rank, world_size, options)
        # To predict, Lightning makes a new loader from the public attributes of this one.
        self.seed, self.shuffle, self.strict_resume = int(seed), bool(shuffle), strict_resume
        self.rank, self.world_size = rank, world_size
        self.batch_size_by_frames = by_frames = _checked_sizes(batch_size_by_frames or {})
        if isinstance(sampler, frameworks.EpochListener):
            sampler = sampler.users_sampler
        self._schedule = Schedule(
            dataset, int(batch_size), self.seed, self.shuffle, bool(drop_last), sampler, by_frames
        )
        self._identity = {
            "samples": len(self._schedule.dataset),
            "dataset": identity_of(dataset),
            "contents": contents_of(dataset),
        }
        self._reader = BatchReader(dataset)
        self._tracker = PositionTracker(self._schedule.samples)
        self._idle_workers: DataLoader[Any] | None = None
        options |= {"num_workers": num_workers, "drop_last": drop_last}
        listener = frameworks.EpochListener(self._tracker, sampler)
        super().__init__(dataset, batch_size, sampler=listener, **options)
        vars(self)["batch_sampler"] = None  # The schedule makes the batches.

    def __repr__(self) -> str:
        samples, (rank, world_size) = self._schedule.samples, self._ranks()
        return (
            f"{type(self).__name__}(samples={samples}, batch_size={self.batch_size}, "
            f"epoch={self.epoch}, {rank=}, {world_size=}, num_workers={self.num_workers})"
        )

    @property
    def epoch(self) -> int:
        """Return the number of finished epochs, which is the epoch that a resumed run is in."""
        return self._tracker.finished_epochs

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. For the epoch of a loaded state, the position is kept."""
        self._tracker.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch received. Any rank can load this state."""
        return self._tracker.state() | self._identity | self._schedule.settings

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass continue from this state, on any number of ranks."""
        if missing := self._tracker.state().keys() - state.keys():
            raise ValueError(
                f"the state has no {min(missing)!r}, so it is not from `LatentLoader.state_dict`. "
                "To go on from another loader's epoch, call `set_epoch`."
            )
        unknown = dict.fromkeys(sorted(state.keys() - self.state_dict().keys()))
        settings, position = self._identity | self._schedule.settings | unknown, state["position"]
        if mismatch := find_mismatch(state, settings, "loader"):
            if self.strict_resume:
                fix = "give the loader `strict_resume=False` to start a new epoch"
                raise mismatch_error(mismatch, fix)
            logger.warning("The %s, so the loader starts a new epoch.", mismatch)
            position = self._schedule.samples if position else 0
        self._tracker.load(state["epoch"], position, state["lead"])

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole epoch."""
        return self._schedule.length(self.epoch, self._ranks().world_size, self._equal_sizes)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # This must be a lazy generator, because Lightning sets the epoch only after calling `iter`.
        current = self._tracker.next_pass()
        epoch = self._schedule.epoch(current.epoch)
        yield from self._run(current, epoch, self._steps(epoch, current.start))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_workers": None}

    def _follow_accelerate(self, settings: frameworks.AccelerateSettings) -> None:
        if settings.splits_the_model and self.rank is None:
            raise ValueError(
                "this Accelerator splits the model or the sequence among ranks, which then need "
                "the same batch. Give LatentLoader the data-parallel `rank` and `world_size`."
            )
        self._accelerate = settings
        if settings.split_batches:
            assert self.batch_size is not None
            world_size = self._ranks().world_size
            for size in (self.batch_size, *self.batch_size_by_frames.values()):
                if size % world_size:
                    raise ValueError(
                        f"batch_size is {size}, but with `split_batches` it must be a multiple of "
                        f"the {world_size} processes."
                    )
            by_frames = {n: size // world_size for n, size in self.batch_size_by_frames.items()}
            self._schedule = replace(
                self._schedule,
                batch_size=self.batch_size // world_size,
                batch_size_by_frames=by_frames,
            )

    def _iterate_from_step(self, step: int) -> Iterator[Any]:
        if self._tracker.latest.start >= self._schedule.samples and step >= len(self):
            return iter(())  # The loaded state has finished the epoch that is being skipped.
        epoch = self._schedule.epoch(self._tracker.next_pass().epoch)
        steps = self._steps(epoch, 0)[step:]
        start = steps[0][0].start if steps else self._schedule.samples
        return self._run(Pass(epoch.number, start, start), epoch, steps)

    def _ranks(self) -> frameworks.Ranks:
        """Look the ranks up. They are not cached, because a framework may start them late."""
        if self.rank is not None and self.world_size is not None:
            return frameworks.Ranks(self.rank, self.world_size)
        if self._accelerate:
            return self._accelerate.ranks
        return frameworks.ranks_of_process_group() or frameworks.ranks_of_environment()

    @property
    def _equal_sizes(self) -> bool:
        """Tell whether to pad the last batches to one size, which accelerate needs to gather."""
        return self._accelerate is not None and self._accelerate.even_batches

    def _steps(self, epoch: Epoch, position: int) -> list[Step]:
        return self._schedule.steps(epoch, position, self._ranks().world_size, self._equal_sizes)

    def _run(self, current: Pass, epoch: Epoch, steps: list[Step]) -> Iterator[Any]:
        accelerate, loop = self._accelerate, frameworks.AccelerateLoop()
        with (
            self._tracker.running(current),
            accelerate.running(loop) if accelerate else nullcontext(),
            self._workers_for(epoch, steps) as batches,
        ):
            for step, batch in zip(steps, batches, strict=True):
                position = step[-1].stop
                if step is steps[-1]:
                    position = self._schedule.samples
                    loop.end_of_dataloader, loop.remainder = True, position - step[0].start
                placed = accelerate.to_device(batch) if accelerate else batch
                self._tracker.record_batch(current, position)
                yield placed

    @contextmanager
    def _workers_for(self, epoch: Epoch, steps: list[Step]) -> Iterator[DataLoader[Any]]:
        """Give a plain DataLoader that reads this rank's batches. No two passes share one."""
        rank, number = self._ranks().rank, epoch.number
        workers, self._idle_workers = self._idle_workers, None
        if workers is None:
            # With torch's global generator, each resume would shift the trainer's random numbers.
            seeded = torch.Generator().manual_seed(torch_seed(self.seed, number, rank))
            options = {name: getattr(self, name) for name in frameworks.WORKER_OPTIONS}
            options["generator"] = self.generator or seeded
            options["collate_fn"] = partial(collate_with, self.collate_fn)
            workers = DataLoader(self._reader, batch_size=None, sampler=[], **options)
        # The last step may be padded past the order's end, so the order wraps around.
        order = np.resize(epoch.order, max(len(epoch.order), steps[-1][-1].stop if steps else 0))
        draws = self._reader.draw_numbers(order)
        spans = (slice(step[rank].start, step[rank].stop) for step in steps)
        requests = [BatchRequest(order[s], Draws(self.seed, number, draws[s])) for s in spans]
        assert isinstance(workers.sampler, list)
        workers.sampler[:] = requests
        # The block may end while the interpreter exits, when attributes can no longer be read.
        keeps_workers = self.persistent_workers
        try:
            yield workers
        finally:
            if keeps_workers:
                self._idle_workers = workers


def _check_data(dataset: Any, sampler: Iterable[int] | None) -> None:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_indexed or isinstance(dataset, str | IterableDataset):
        raise TypeError(
            f"the dataset is a {type(dataset).__name__}, but LatentLoader takes a LatentDataset, "
            "or a dataset with indices around one. Use `LatentLoader(LatentDataset(path), ...)`."
        )
    if not len(dataset):
        raise ValueError("the dataset has no samples, but a LatentLoader needs at least one.")
    if isinstance(sampler, BatchSampler | ResumableSampler):
        raise ValueError(
            f"the sampler is a {type(sampler).__name__}, which gives batches, but a LatentLoader "
            "makes its own. Leave the sampler out, or give one that yields single indices."
        )


def _checked_sizes(by_frames: Mapping[int, int]) -> dict[int, int]:
    numbers = [*by_frames, *by_frames.values()] if isinstance(by_frames, Mapping) else [None]
    if not all(isinstance(number, Integral) and int(number) > 0 for number in numbers):
        raise ValueError(
            f"batch_size_by_frames is {by_frames!r}, but takes a dictionary from a clip's number "
            "of frames to its batch size, such as {1: 16, 33: 2}."
        )
    return {int(frames): int(size) for frames, size in by_frames.items()}


def _check_options(
    batch_size: int, rank: int | None, world_size: int | None, options: dict[str, Any]
) -> None:
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise ValueError(f"batch_size is {batch_size!r}, but takes a whole number from 1 up.")
    if (rank, world_size) != (None, None) and rank not in range(world_size or 0):
        raise ValueError(
            f"rank is {rank} and world_size is {world_size}. Give both, with a rank from 0 to "
            "world_size - 1, or give neither."
        )
    if options.get("batch_sampler") is not None or not options.get("in_order", True):
        raise ValueError(
            "a LatentLoader makes its own batches and gives them in order, so it takes neither "
            "`batch_sampler` nor `in_order=False`. Give `batch_size`, and a `sampler` if need be."
        )
