"""This module turns the stored moments, or a tokenizer's codes, into a trainer's latents."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.statistics import ChannelStats
from latent_assets.store import Column, Normalize, Store
from latent_assets.store.normalization import affine_for
from latent_assets.training import shared_memory
from latent_assets.training.noise import Randomness

Latents = Literal["sample", "mean", "moments"]

# Values are processed in chunks of this size, which fit in the CPU cache.
_VALUES_AT_ONCE = 2**16


class ContinuousLatents:
    """This transform draws from a VAE's posterior, and normalises as `(z - shift) * scale`."""

    def __init__(
        self,
        column: Column,
        stats: Callable[[], ChannelStats],
        latents: Latents,
        normalize: Normalize,
        target_std: float | None,
    ) -> None:
        self._column, self._options = column, (latents, normalize, target_std)
        self.field = "moments" if latents == "moments" else "latents"
        self._adds_noise = latents == "sample" and not column.conventions.get("deterministic")
        self._dimensions = len(column.dimensions)
        # Patches of `fold` by `fold` positions become channels before the shift and scale apply.
        shift, scale, self.fold = affine_for(normalize, column, stats)
        self.kind = "moments" if latents == "moments" else f"latents folded by {self.fold}"
        """Transforms of one kind turn moments of one shape into fields that can share a batch."""
        both = np.array(np.broadcast_arrays(shift, np.multiply(scale, target_std or 1)), np.float32)
        self._shift_and_scale = both.reshape(2, -1, *[1] * (self._dimensions - 1))
        self.settings: dict[str, object] = {"latents": latents, "normalize": normalize}
        """These settings must be equal in the datasets of a mixture."""
        self.settings["target_std"] = target_std or 1
        if normalize == "model":
            self.settings["the VAE's shift and scale"] = both.tolist()

    def with_statistics(self, statistics: Mapping[str, ChannelStats]) -> Self:
        """Return the transform that has a mixture's statistics in the place of the store's."""
        return type(self)(self._column, lambda: statistics["latents"], *self._options)

    def apply(self, moments: NDArray[Any], random: Randomness) -> NDArray[Any]:
        """Turn moments (N, 2C, ...) into float32 latents (N, C, ...), unless moments are wanted."""
        if self.field == "moments":
            return moments
        count, channels, *sides = moments.shape
        latents = shared_memory.empty((count, channels // 2, *sides), np.float32)
        shift, scale = self._shift_and_scale
        step = max(_VALUES_AT_ONCE // latents[0].size, 1)
        for start in range(0, count, step):
            part = slice(start, start + step)
            # numpy widens float16 several times slower than torch.
            mean, log_variance = torch.from_numpy(moments[part]).chunk(2, 1)
            values = torch.from_numpy(latents[part]).copy_(mean).numpy()
            if self._adds_noise:
                spread = log_variance.float().clamp(*LOG_VARIANCE_RANGE).numpy()
                spread *= 0.5
                np.exp(spread, out=spread)
                spread *= random[part].normal(values.shape[1:])
                values += spread
            if self.fold == 1:
                values -= shift
                values *= scale
        return latents if self.fold == 1 else self.normalize(torch.from_numpy(latents)).numpy()

    def sample(self, moments: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
        mean, log_variance = moments.float().chunk(2, -self._dimensions)
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        return self.normalize(mean + (log_variance.clamp(*LOG_VARIANCE_RANGE) / 2).exp() * noise)

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        if self.fold > 1:
            latents = torch.pixel_unshuffle(latents, self.fold)
        shift, scale = self._shift_and_scale_like(latents)
        return torch.mul(latents - shift, scale)

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        shift, scale = self._shift_and_scale_like(latents)
        latents = latents / scale + shift
        return torch.pixel_shuffle(latents, self.fold) if self.fold > 1 else latents

    def _shift_and_scale_like(self, latents: torch.Tensor) -> torch.Tensor:
        """Return both in the type and on the device of `latents`, without waiting for a GPU.

        The few bytes are sent again on each call. A copy that stayed on the GPU would belong to one
        stream, and would travel with the dataset to a loader's workers.
        """
        tensor = torch.from_numpy(self._shift_and_scale).to(latents.dtype)
        # Pinning avoids a synchronisation with the GPU, but torch.compile cannot trace it.
        if latents.is_cuda and not torch.compiler.is_compiling():
            tensor = tensor.pin_memory()
        return tensor.to(latents.device, non_blocking=latents.is_cuda)


class DiscreteLatents:
    """This transform only widens a tokenizer's codes to int64, which embeddings and losses take."""

    field, kind, fold = "latents", "codes", 1

    def __init__(self, store: Store, latents: Latents, normalize: Normalize) -> None:
        self._reason = f"{store.path} holds a tokenizer's integer codes"
        if latents != "sample":
            raise ValueError(f"latents is {latents!r}, but {self._reason}. Leave `latents` out.")
        if normalize == "channel":
            raise ValueError(f"normalize is 'channel', but {self._reason}. Leave `normalize` out.")
        self.settings: dict[str, object] = {"latents": self.kind}

    def with_statistics(self, statistics: Mapping[str, ChannelStats]) -> Self:
        return self

    def apply(self, codes: NDArray[Any], random: Randomness) -> NDArray[Any]:
        widened = shared_memory.empty(codes.shape, np.int64)
        widened[...] = codes
        return widened

    def sample(self, moments: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
        raise ValueError(f"{self._reason}, which have no posterior. Use batch['latents'] as it is.")

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        return latents

    denormalize = normalize


class NoLatents:
    """This class stands in for the transform where there is no VAE, and explains every misuse."""

    field, kind, fold = "latents", "latents", 1

    def __init__(self, store: Store) -> None:
        self.reason = f"{store.path} has no latents, because its recipe has `vae: none`"
        self.settings: dict[str, object] = {}

    def with_statistics(self, statistics: Mapping[str, ChannelStats]) -> Self:
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(f"{self.reason}.")

    apply = sample = normalize = denormalize = _refuse


LatentTransform = ContinuousLatents | DiscreteLatents | NoLatents


def latent_transform(
    store: Store, latents: Latents, normalize: Normalize, target_std: float | None
) -> LatentTransform:
    """Return the transform for the store's `moments`."""
    if target_std is not None and not (normalize == "channel" and target_std > 0):
        raise ValueError("target_std takes a positive number, and needs normalize='channel'.")
    if not store.has_moments:
        absent = NoLatents(store)
        if latents != "sample" or normalize == "channel":
            raise ValueError(
                f"{absent.reason}. Leave `latents` and `normalize` out. To scale features, use "
                "dataset.stats('features/NAME')."
            )
        return absent
    column = store.moments_column
    if column.is_discrete:
        return DiscreteLatents(store, latents, normalize)
    stats = partial(store.stats, column.statistics)
    return ContinuousLatents(column, stats, latents, normalize, target_std)
