"""Where the models run, and how batches get there and back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# A generous bound on the SD VAE's working memory in float32.
_GPU_BYTES_PER_PIXEL = 6000
_GPU_MAX_BATCH_PIXELS = 64 * 256**2
# On a CPU, larger batches take more memory and no less time.
_CPU_BATCH_PIXELS = 4 * 256**2


class Device:
    """The current CUDA device if there is one, else the CPU."""

    def __init__(self) -> None:
        self.is_cuda = torch.cuda.is_available()
        self.torch_device = torch.device("cuda" if self.is_cuda else "cpu")
        self.name = f"cuda ({torch.cuda.get_device_name()})" if self.is_cuda else "cpu"
        self.memory_format = torch.channels_last if self.is_cuda else torch.contiguous_format
        if self.is_cuda:
            # By default float32 convolutions run in TF32, which is about 1e-3 off.
            torch.backends.cudnn.allow_tf32 = False

    def half_types(self) -> list[torch.dtype]:
        """The 16-bit types that are faster here than float32, the more exact first."""
        if not self.is_cuda:
            return []
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return [torch.float16, *([torch.bfloat16] if has_bfloat16 else [])]

    def batch_size(self, pixels_per_sample: int) -> int:
        pixels = _CPU_BATCH_PIXELS
        if self.is_cuda:
            free_bytes, _ = torch.cuda.mem_get_info()
            pixels = min(free_bytes // _GPU_BYTES_PER_PIXEL, _GPU_MAX_BATCH_PIXELS)
        return max(pixels // pixels_per_sample, 1)

    def upload(self, samples: Sequence[NDArray[Any]]) -> torch.Tensor:
        """Images (H, W, 3) to (B, 3, H, W) in [0, 1], staying uint8 until they have arrived.

        Clips, which are float32, are only stacked.
        """
        shape, dtype = (len(samples), *samples[0].shape), getattr(torch, samples[0].dtype.name)
        staging = torch.empty(shape, dtype=dtype, pin_memory=self.is_cuda)
        np.stack(samples, out=staging.numpy())
        batch = staging.to(self.torch_device, non_blocking=True)
        if batch.is_floating_point():
            return batch
        pixels = batch.permute(0, 3, 1, 2)
        return pixels.to(torch.float32, memory_format=self.memory_format) / 255

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Start copying to the host. The function returned waits for the arrays."""
        # Without blocking, torch copies into pinned memory and the GPU's queue stays full.
        copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.current_stream().record_event() if self.is_cuda else None

        def wait() -> list[NDArray[Any]]:
            if copied is not None:
                copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait
