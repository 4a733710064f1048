"""From stored moments to the latents that a trainer takes, and back."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.store import NORMALIZATIONS, Normalize, Store
from latent_assets.training import buffers
from latent_assets.training.noise import Randomness

Latents = Literal["sample", "mean", "moments"]

# The arithmetic goes through this many values at a time, which stay in the processor's cache.
_VALUES_AT_ONCE = 2**16


class LatentMaker:
    def __init__(
        self, store: Store, latents: Latents, normalize: Normalize, target_std: float | None
    ) -> None:
        moments = store.column("moments")
        self._latents = latents
        self._draws = latents == "sample" and not moments.conventions.get("deterministic")
        shift, scale, self._fold = NORMALIZATIONS[normalize](store)
        shape = -1, *[1] * (len(moments.dimensions) - 1)
        self._shift = np.asarray(shift, np.float32).reshape(shape)
        self._scale = np.asarray(np.multiply(scale, target_std or 1), np.float32).reshape(shape)
        self._shift_and_scale = np.stack(np.broadcast_arrays(self._shift, self._scale))

    @property
    def form(self) -> str:
        """Makers with equal forms turn equal shapes of moments into equal shapes of one field."""
        return "moments" if self._latents == "moments" else f"latents folded by {self._fold}"

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        if self._fold > 1:
            latents = torch.pixel_unshuffle(latents, self._fold)
        shift, scale = _placed_like(latents, self._shift_and_scale)
        return torch.mul(latents - shift, scale)

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        shift, scale = _placed_like(latents, self._shift_and_scale)
        latents = latents / scale + shift
        return torch.pixel_shuffle(latents, self._fold) if self._fold > 1 else latents

    def sample(self, moments: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
        mean, log_variance = moments.float().chunk(2, -self._shift.ndim)
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        return self.normalize(mean + (log_variance.clamp(*LOG_VARIANCE_RANGE) / 2).exp() * noise)

    def make(self, moments: NDArray[Any], random: Randomness) -> NDArray[Any]:
        """From (N, 2C, ...) to what was asked for."""
        if self._latents == "moments":
            return moments
        channels = moments.shape[1] // 2
        latents = buffers.empty((len(moments), channels, *moments.shape[2:]), np.float32)
        step = max(_VALUES_AT_ONCE // latents[0].size, 1)
        for start in range(0, len(moments), step):
            part = slice(start, start + step)
            # numpy widens float16 several times slower than torch.
            mean, log_variance = torch.from_numpy(moments[part]).chunk(2, 1)
            values = torch.from_numpy(latents[part]).copy_(mean).numpy()
            if self._draws:
                spread = log_variance.float().clamp(*LOG_VARIANCE_RANGE).numpy()
                spread *= 0.5
                np.exp(spread, out=spread)
                spread *= random[part].normal(values.shape[1:])
                values += spread
            if self._fold == 1:
                values -= self._shift
                values *= self._scale
        return latents if self._fold == 1 else self.normalize(torch.from_numpy(latents)).numpy()


class CodeMaker:
    """A discrete tokenizer's codes are only widened to int64, which embeddings and losses take."""

    form = "codes"

    def __init__(self, store: Store, latents: Latents, normalize: Normalize) -> None:
        self._fact = f"{store.path} holds a tokenizer's integer codes"
        if latents != "sample":
            raise ValueError(
                f"latents is {latents!r}, but {self._fact}, which have no mean or variance. "
                "Leave `latents` out."
            )
        if normalize == "channel":
            raise ValueError(
                f"normalize is 'channel', but {self._fact}, which cannot be scaled. "
                "Leave `normalize` out."
            )

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        return latents

    denormalize = normalize

    def sample(self, moments: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
        raise ValueError(
            f"{self._fact}, so there is no posterior to sample. Use batch['latents'] as it is."
        )

    def make(self, codes: NDArray[Any], random: Randomness) -> NDArray[Any]:
        widened = buffers.empty(codes.shape, np.int64)
        widened[...] = codes
        return widened


def _placed_like(latents: torch.Tensor, values: NDArray[np.float32]) -> torch.Tensor:
    """Return `values` in the type and on the device of `latents`, without waiting for a GPU.

    The few bytes are sent again on each call. A copy that stayed on the GPU would belong to one
    stream, and would travel with the dataset to a loader's workers.
    """
    tensor = torch.from_numpy(values).to(latents.dtype)
    # A copy from pageable memory waits for the GPU's queue. The compiler cannot trace pinning.
    if latents.is_cuda and not torch.compiler.is_compiling():
        tensor = tensor.pin_memory()
    return tensor.to(latents.device, non_blocking=latents.is_cuda)
