"""`torch.compile`, with its results kept between runs and one graph for all batches."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from latent_assets.models.memory import BatchLimit, is_out_of_memory
from latent_assets.models.substitution import sharing_weights

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def compiled(body: Module, part: str, batches: BatchLimit) -> Module:
    """`part` names the submodule to compile, or is empty for the whole."""
    _keep_cache()
    variant = sharing_weights(body)
    variant.get_submodule(part).compile()
    return InFullBatches(variant, batches)


def _filled(batch: Tensor, size: int) -> Tensor:
    """With copies of its last sample. A full one is copied too, or it might get its own graph."""
    is_channels_last = batch.ndim == 4 and batch.stride(1) == 1
    full = torch.empty(
        (max(size, len(batch)), *batch.shape[1:]),
        dtype=batch.dtype,
        device=batch.device,
        memory_format=torch.channels_last if is_channels_last else torch.contiguous_format,
    )
    full[: len(batch)], full[len(batch) :] = batch, batch[-1]
    return full


class InFullBatches(Module):
    def __init__(self, body: Module, batches: BatchLimit) -> None:
        super().__init__()
        self.body = body
        self._batches = batches

    def forward(self, batch: Tensor) -> Tensor:
        while True:
            size = self._batches.size or 1
            try:
                output: Tensor = self.body(_filled(batch, size))
            except RuntimeError as error:
                if size <= len(batch) or not is_out_of_memory(error):
                    raise
                self._batches.halve(size)
            else:
                return output[: len(batch)]


def _keep_cache() -> None:
    """torch's own place is among the temporary files, which a reboot or a Slurm job loses."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler sets the variable, so its presence does not show a user's choice.
    if os.environ.get(_CACHE_VARIABLE) in (None, default_cache_dir()):
        with suppress(OSError, RuntimeError):  # a home may be absent or read-only
            caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := caches / "latent-assets" / "compiled").mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[_CACHE_VARIABLE] = str(folder)
