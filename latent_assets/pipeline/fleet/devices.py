"""This module finds this machine's devices, and locks each so that two runs never share one."""

import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from latent_assets.cores import usable_cores
from latent_assets.errors import RecipeError, RunError, get_logger
from latent_assets.processes import Process

logger = get_logger(__name__)

SECONDS_BETWEEN_CLAIMS = 0.5
WAITING = "Another run has %s. This one takes it once it is free."

_LOCKS_VARIABLE = "LATENT_ASSETS_LOCKS"
# TMPDIR would not do, as it differs between users and between a scheduler's jobs.
_USUAL_LOCKS = "/tmp"
# Slurm sets these for `--gres=shard:N` and `--gres=mps:N`.
_SLURM_FRACTIONS = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
WORKER_MODULE = "latent_assets.pipeline.fleet.worker"


@dataclass(eq=False)
class LocalSlot:
    """A local slot is one device of this machine, with its share of the cores."""

    name: str
    cores: int
    identity: str | None
    """This names the lock file in all processes. It is None if runs may share the device."""
    selector: str = ""
    """CUDA_VISIBLE_DEVICES selects the GPU by this name."""
    is_spare: bool = field(default=False, init=False)
    _lock: int | None = field(default=None, init=False)

    @property
    def suits_this_process(self) -> bool:
        """Tell whether this is a CPU or cuda:0, which is the default GPU of every new thread."""
        return not self.selector or self.name == "cuda:0"

    def claim(self) -> bool:
        """Try to take the lock without blocking. The kernel releases it even after a crash."""
        if self.identity and self._lock is None:
            descriptor = _open_lock(self.identity)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._lock = descriptor
        return True

    def wait_and_claim(self) -> None:
        if not self.claim():
            logger.info(WAITING, self.name)
            while not self.claim():
                time.sleep(SECONDS_BETWEEN_CLAIMS)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.wait_and_claim()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def start(self) -> Process:
        threads = {"OMP_NUM_THREADS": str(self.cores)}
        return Process(WORKER_MODULE, threads | {"CUDA_VISIBLE_DEVICES": self.selector})


def local_slots(devices: Sequence[str] | None) -> list[LocalSlot]:
    """Return a slot for each device, which by default is every visible GPU, or else the CPU."""
    gpus = {}
    if not devices or any(name.startswith("cuda") for name in devices):
        from latent_assets.models.device import visible_gpus

        gpus = visible_gpus()
    names = devices or list(gpus) or ["cpu"]
    cores, slots = max(usable_cores() // len(names), 1), []
    for name in names:
        if name.startswith("cpu"):
            slots.append(LocalSlot(name, cores, None if name == "cpu" else name.replace(":", "-")))
        elif name in gpus:
            uuid, selector = gpus[name]
            identity = None if _slurm_shares(len(gpus)) else uuid
            slots.append(LocalSlot(name, cores, identity, selector))
        else:
            raise RecipeError(
                f"devices names {name}, but the visible GPUs are: {', '.join(gpus) or 'none'}."
            )
    return slots


def _slurm_shares(visible_gpus: int) -> bool:
    """Tell whether Slurm deliberately shares this task's GPU with other tasks.

    Tasks that each see several GPUs still lock them, and so divide them among themselves.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return False
    has_a_fraction = any(os.environ.get(variable, "0") != "0" for variable in _SLURM_FRACTIONS)
    has_other_tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    return has_a_fraction or (has_other_tasks and visible_gpus == 1)


def _open_lock(identity: str) -> int:
    path = f"{os.environ.get(_LOCKS_VARIABLE) or _USUAL_LOCKS}/latent-assets-{identity}.lock"
    try:
        # Linux refuses a plain O_CREAT on another user's file in /tmp.
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)
            return descriptor
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise RunError(
            f"cannot open the lock {path}: {error.strerror}. "
            f"Set {_LOCKS_VARIABLE} to a local folder that all runs on this machine share."
        ) from None
