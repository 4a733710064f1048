"""This module selects the device for the models, and copies batches to and from it."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.cores import usable_cores
from latent_assets.models import host

# This number is a generous bound on the SD VAE's working memory in float32.
_GPU_BYTES_PER_PIXEL = 6000
_GPU_MAX_BATCH_PIXELS = 64 * 256**2
# On a CPU, larger batches take more memory and no less time.
_CPU_BATCH_PIXELS = 8 * 256**2
# torch's backend flags are process-wide, and a second thread recomputes rows that overflowed.
_IN_USE = threading.RLock()


Seconds = Callable[[], float]


class Gpu(NamedTuple):
    uuid: str
    selector: str
    """The selector names the GPU in CUDA_VISIBLE_DEVICES."""


def visible_gpus() -> dict[str, Gpu]:
    """Return the GPUs under torch's names for them, such as "cuda:0"."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = listed.split(",") if listed else list(map(str, range(count)))
    uuids = (str(torch.cuda.get_device_properties(n).uuid) for n in range(count))
    return {f"cuda:{n}": Gpu(uuid, selectors[n].strip()) for n, uuid in enumerate(uuids)}


def find_device(name: str | None = None) -> "Device":
    """Return the current CUDA device, or the CPU if `name` asks for it or there is no GPU."""
    wants_cpu = name is not None and name.startswith("cpu")
    if host.may_tune():
        _limit_threads(usable_cores())
    return CudaDevice() if not wants_cpu and torch.cuda.is_available() else Device()


def _limit_threads(cores: int) -> None:
    """Cap torch's threads at the container's CPU quota, as torch starts one per host core."""
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > cores:
        torch.set_num_threads(cores)


class Device:
    """This base class is the CPU device, on which every call is synchronous."""

    is_cuda = False
    name = "cpu"
    torch_device = torch.device("cpu")
    memory_format = torch.contiguous_format
    gains_by_compiling = False
    samples_checked = 2
    """A faster mode is compared with float32 on this many samples."""
    batches_ahead = 2
    """The queues between the stages of a pass hold this many batches."""

    @cached_property
    def _cores(self) -> int:
        return usable_cores()  # Reading the cgroups is too slow to repeat for each batch.

    def fast_precisions(self) -> list[str]:
        """Return the precisions that are faster than float32 on this device, preferred first."""
        return []

    @contextmanager
    def arithmetic(self, precision: str, is_recurring: bool) -> Iterator[None]:
        """Set torch up for one call of a model. `is_recurring` says that the shape will recur."""
        before = torch.get_num_threads()
        if not host.may_tune():
            _limit_threads(self._cores)
        try:
            yield
        finally:
            if torch.get_num_threads() != before:
                torch.set_num_threads(before)

    def place(self, network: torch.nn.Module, keeps_layout: bool = False) -> None:
        """Move a network's weights to the device, in the layout that is fastest there."""
        # The channels-last format exists only for four axes, and a 3D convolution has five.
        is_kept = keeps_layout or any(weight.ndim == 5 for weight in network.parameters())
        layout = torch.preserve_format if is_kept else self.memory_format
        network.to(self.torch_device, memory_format=layout)  # type: ignore[call-overload]

    def return_unused_memory(self) -> None:
        """Release the unused memory that torch's caching allocator holds."""

    def batch_size(self, pixels_per_sample: int) -> int:
        return max(_CPU_BATCH_PIXELS // pixels_per_sample, 1)

    def upload(self, samples: Sequence[NDArray[Any]]) -> torch.Tensor:
        """Turn images (H, W, 3) into (B, 3, H, W) in [0, 1], and videos into (B, 3, F, H, W).

        Sound and tokens are only stacked.
        """
        if samples[0].dtype != np.uint8:
            return torch.from_numpy(np.stack(samples))
        # We use numpy, since torch's threads would busy-wait on the cores that decode samples.
        batch = np.empty((len(samples), 3, *samples[0].shape[:-1]), np.float32)
        for pixels, out in zip(samples, batch, strict=True):
            np.divide(np.moveaxis(pixels, -1, 0), np.float32(255), out=out)
        return torch.from_numpy(batch)

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Start copying to the host. The function returned waits for the arrays."""
        return lambda: [tensor.contiguous().numpy() for tensor in tensors]

    def stopwatch(self) -> Callable[[], Seconds]:
        """Start a timer and return `stop`, which returns a function to await the elapsed time."""
        started = time.perf_counter()

        def stop() -> Seconds:
            seconds = time.perf_counter() - started
            return lambda: seconds

        return stop


class CudaDevice(Device):
    """On a GPU, transfers use separate CUDA streams, so that they overlap with inference."""

    is_cuda = True
    torch_device = torch.device("cuda")
    memory_format = torch.channels_last
    gains_by_compiling = True
    samples_checked = 8
    batches_ahead = 8  # These batches keep the GPU busy between one shard and the next.

    def __init__(self) -> None:
        self.name = f"cuda ({torch.cuda.get_device_name()})"
        self._inward, self._outward = torch.cuda.Stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def fast_precisions(self) -> list[str]:
        # The same generation of GPUs, Ampere, brought both bfloat16 and TF32.
        has_both = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["float16", "bfloat16", "tf32"] if has_both else ["float16"]

    @contextmanager
    def arithmetic(self, precision: str, is_recurring: bool) -> Iterator[None]:
        with arithmetic(allows_tf32=precision == "tf32", times_algorithms=is_recurring):
            yield

    def return_unused_memory(self) -> None:
        torch.cuda.empty_cache()

    def batch_size(self, pixels_per_sample: int) -> int:
        """Return a size that fits the free memory, as a power of two so that it divides a shard."""
        free_bytes, _ = torch.cuda.mem_get_info()
        pixels = min(free_bytes // _GPU_BYTES_PER_PIXEL, _GPU_MAX_BATCH_PIXELS)
        return 1 << (max(pixels // pixels_per_sample, 1).bit_length() - 1)

    def upload(self, samples: Sequence[NDArray[Any]]) -> torch.Tensor:
        """Queue the copy. Pixels are transferred as uint8, and keep the channels-last layout."""
        shape, dtype = (len(samples), *samples[0].shape), getattr(torch, samples[0].dtype.name)
        staging = torch.empty(shape, dtype=dtype, pin_memory=True)
        np.stack(samples, out=staging.numpy())
        with torch.cuda.stream(self._inward):
            batch = staging.to(self.torch_device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._inward)
        batch.record_stream(torch.cuda.current_stream())
        return batch.movedim(-1, 1) / 255 if batch.dtype == torch.uint8 else batch

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[NDArray[Any]]]:
        sources = [tensor.contiguous() for tensor in tensors]
        self._outward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._outward):
            # With `non_blocking`, torch copies into pinned memory.
            copies = [source.to("cpu", non_blocking=True) for source in sources]
            copied = _recorded_event()
        for source in sources:
            source.record_stream(self._outward)  # The allocator must not reuse it during the copy.

        def wait() -> list[NDArray[Any]]:
            copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def stopwatch(self) -> Callable[[], Seconds]:
        started = _recorded_event()

        def stop() -> Seconds:
            stopped = _recorded_event()

            def seconds() -> float:
                stopped.synchronize()
                return float(started.elapsed_time(stopped)) / 1000

            return seconds

        return stop


def _recorded_event() -> Any:
    """Record a blocking CUDA event, so that waiting for it sleeps and does not occupy a core."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


@contextmanager
def arithmetic(allows_tf32: bool, times_algorithms: bool) -> Iterator[None]:
    """Set torch's global backend flags for one of our GPU calls, and restore them afterwards.

    TF32 is allowed in convolutions only, as it is by torch's default. With `times_algorithms`,
    cuDNN tries its algorithms on each new shape and keeps the fastest.
    """
    backends = torch.backends
    # The older `allow_tf32` cannot be read once a program has set one of these.
    switches = [
        (backends.cudnn.conv, "fp32_precision", "tf32" if allows_tf32 else "ieee"),  # type: ignore[attr-defined]
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn, "benchmark", times_algorithms),
    ]
    with _IN_USE, ExitStack() as restoring:
        for owner, name, value in switches:
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
