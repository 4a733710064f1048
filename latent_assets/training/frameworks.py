"""This module fits the loader and the sampler to torch.distributed, accelerate and Lightning.

accelerate would replace a loader with its own, which shards the batches again and cannot resume
exactly. Lightning can give a sampler the wrong epoch number after a resume. Neither has a hook for
this or announces itself to the loader, so this module detects them by inspecting the call stack.
All that depends on their internals is here, and test_frameworks.py runs it against the real ones.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from latent_assets.training.position import PositionTracker

WORKER_OPTIONS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
_READ_TO_REBUILD = frozenset([*WORKER_OPTIONS, "batch_sampler", "dataset", "generator", "sampler"])
_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
_FABRIC = "lightning.fabric.wrappers", "lightning_fabric.wrappers"


class Ranks(NamedTuple):
    rank: int
    world_size: int


def ranks_of_process_group() -> Ranks | None:
    if distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    return None


def ranks_of_environment() -> Ranks:
    """Read the ranks from torchrun's environment variables, before a process group exists."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Ranks(0, 1)


def is_under_lightning() -> bool:
    return any(_frames_in(*_LIGHTNING))


def is_sharded_by_accelerate() -> bool:
    """Return whether the caller's batches go to a loader that shares them among the ranks."""
    sharders = "BatchSamplerShard", "DataLoaderDispatcher"
    return _calling_object(sharders, "accelerate.data_loader") is not None


class EpochListener(DistributedSampler[int]):
    """The listener takes the place of a loader's `sampler`, to which Lightning gives the epoch.

    Lightning would replace a sampler of any class but `DistributedSampler`.
    """

    def __init__(self, tracker: PositionTracker, users_sampler: Iterable[int] | None) -> None:
        self._tracker, self.users_sampler = tracker, users_sampler

    def set_epoch(self, epoch: int) -> None:
        # Fabric's epoch is ignored: it counts every loop, even a peek, and resets on a resume.
        if not any(_frames_in(*_FABRIC)):
            self._tracker.set_framework_epoch(int(epoch), _lightning_resumes_in_mid_epoch())

    def __iter__(self) -> Iterator[int]:
        raise TypeError("a LatentLoader's sampler has no indices. Loop over the loader itself.")

    def __len__(self) -> int:
        raise TypeError("a LatentLoader's sampler has no length. Use `len(loader)`.")


@dataclass(eq=False)
class AccelerateLoop:
    """accelerate reads these two attributes to accumulate gradients and to gather metrics."""

    end_of_dataloader: bool = False
    remainder: int = -1
    """The last step has this many samples, apart from its padding."""


class AccelerateSettings:
    """A loader follows these settings of the Accelerator that prepared it."""

    def __init__(self, accelerator: Any) -> None:
        # The ranks of one tensor-, context- or sequence-parallel group need the same batch.
        parallelism = getattr(accelerator, "parallelism_config", None)
        self.splits_the_model = getattr(parallelism, "non_data_parallel_size", 1) > 1
        self.ranks = Ranks(accelerator.process_index, accelerator.num_processes)
        self.split_batches: bool = accelerator.split_batches
        self.even_batches: bool = accelerator.even_batches
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking: bool = accelerator.non_blocking
        self._gradient_state = accelerator.gradient_state

    def to_device(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        send_to_device = sys.modules["accelerate.utils"].send_to_device
        return send_to_device(batch, self._device, non_blocking=self._non_blocking)

    @contextmanager
    def running(self, loop: AccelerateLoop) -> Iterator[None]:
        """Make `loop` accelerate's active loader while the block runs."""
        state = self._gradient_state
        state.dataloader_references += [loop]
        try:
            yield
        finally:
            state.dataloader_references = [it for it in state.dataloader_references if it != loop]


class AccelerateAwareLoader(DataLoader[Any]):
    """This base class of `LatentLoader` keeps accelerate from rebuilding the loader."""

    use_stateful_dataloader = True
    """This flag makes `accelerator.save_state` and `load_state` include the loader's state."""
    _accelerate: AccelerateSettings | None = None

    def _follow_accelerate(self, settings: AccelerateSettings) -> None:
        """Adopt the settings of the Accelerator that is preparing the loader."""
        raise NotImplementedError

    def _iterate_from_step(self, step: int) -> Iterator[Any]:
        """Run a pass that skips the epoch's first `step` steps, ignoring any loaded position."""
        raise NotImplementedError

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Answer `accelerator.prepare`, which then returns a prepared loader as it is."""
        if accelerator := _calling_object(["Accelerator"], "accelerate.accelerator"):
            self._follow_accelerate(AccelerateSettings(accelerator))
        return self._accelerate is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Ignore the flag that `accelerator.prepare` sets at its end, as it is known already."""

    def __getattribute__(self, name: str) -> Any:
        # accelerate reads these attributes only to rebuild a loader, which would lose its order.
        if name in _READ_TO_REBUILD:
            callers = {frame.f_code.co_name for frame in _frames_in("accelerate.data_loader")}
            if "skip_first_batches" in callers:
                return getattr(self._skipping_proxy, name)
            if "prepare_data_loader" in callers:
                raise TypeError(
                    "accelerate's function `prepare_data_loader` cannot rebuild a LatentLoader. "
                    "Use `accelerator.prepare(loader)`."
                )
        return super().__getattribute__(name)

    @cached_property
    def _skipping_proxy(self) -> DataLoader[Any]:
        steps: Any = _SkippableSteps(self)
        return DataLoader(steps, batch_sampler=steps, collate_fn=next)  # type: ignore[arg-type]


class _SkippableSteps(Dataset[Any]):
    """`skip_first_batches` builds a new loader with this object as both dataset and batch sampler.

    As the batch sampler, it yields the numbers of the steps. As the dataset, it starts a pass of
    the real loader at the first step that is not skipped, and hands that pass's batches on.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        # When transformers' Trainer resumes, it gives the epoch only to the batch sampler.
        self.set_epoch = loader.set_epoch
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[int]:
        if is_sharded_by_accelerate():
            raise TypeError(
                "accelerate would shard these batches again. Prepare the LatentLoader first, and "
                "then call `skip_first_batches`."
            )
        steps = len(self)
        try:
            yield from range(steps)
            # One more request lets the pass end, even if every step was skipped.
            next(self.__getitems__(steps), None)
        finally:
            self._batches = None

    def __getitems__(self, step: int) -> Iterator[Any]:
        self._batches = self._batches or self._loader._iterate_from_step(step)
        return self._batches


def _lightning_resumes_in_mid_epoch() -> bool:
    """Return whether Lightning's trainer goes on counting the batches of an epoch that it began.

    The trainer does so under the next epoch's number if `max_steps` stopped the earlier run.
    """
    fit_loop = _calling_object(["_FitLoop"], *_LIGHTNING)
    if fit_loop is None or not fit_loop.epoch_loop.restarting:
        return False
    done = fit_loop.epoch_loop.batch_progress.current.processed
    return bool(0 < done < fit_loop.trainer.num_training_batches)


def _frames_in(*modules: str) -> Iterator[FrameType]:
    """Yield the stack frames in these modules or packages, starting with the innermost."""
    prefixes = tuple(f"{module}." for module in modules)
    for frame, _ in walk_stack(sys._getframe()):
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            yield frame


def _calling_object(classes: Iterable[str], *modules: str) -> Any:
    """Return the instance of one of these classes whose method is running, or None."""
    for frame in _frames_in(*modules):
        if frame.f_code.co_qualname.partition(".")[0] in classes:
            return frame.f_locals.get("self")
    return None
