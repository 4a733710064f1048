"""What every model offers the pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import Conventions
from latent_assets.models.memory import BatchLimit
from latent_assets.quantization import as_values
from latent_assets.recipe import Compile
from latent_assets.statistics import ChannelStats

if TYPE_CHECKING:
    import torch
    from torch.nn import Module

    from latent_assets.models.decoder import Decoder
    from latent_assets.models.substitution import Substitute


NO_TOKEN = -1
"""What fills up the shorter texts of a batch."""

_SEQUENCES = ("time", "position")


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]
    """All about the model that decides its values, and nothing else."""
    conventions: Conventions
    """What a reader of the values should know."""
    dimensions: tuple[str, ...]
    """The axes of one sample's output. One of them is `channel`, unless it is codes."""
    shape: tuple[int | None, ...] | None
    """Their lengths, with None for a sequence. None altogether if only running the model tells."""
    is_posterior: bool = False
    """Whether the channels are means followed by log-variances."""

    @property
    def sequence_axis(self) -> int | None:
        """The axis along which samples differ in length."""
        return next((n for n, name in enumerate(self.dimensions) if name in _SEQUENCES), None)

    @property
    def is_discrete(self) -> bool:
        """Tell whether the values are a tokenizer's integer codes."""
        return self.conventions.get("discrete", False)

    @property
    def channel_axis(self) -> int:
        """In a batch."""
        return self.dimensions.index("channel") + 1

    def statistics_of(self, stored: NDArray[Any]) -> ChannelStats:
        """Return the statistics of a batch on the host. Codes count as one channel."""
        if self.is_discrete:
            return ChannelStats.of(stored.reshape(-1, 1), channel_axis=1, is_posterior=False)
        return ChannelStats.of(as_values(stored), self.channel_axis, self.is_posterior)


class Network(NamedTuple):
    """A loaded model: float32, on the CPU, in evaluation mode."""

    prepare: "Module"
    """From (B, 3, H, W) in [0, 1], or (B, channels, time), to the body's input, in float32."""
    body: "Module"
    """From there to (B, *dimensions). It may be cast to half precision."""
    compiled_part: str = ""
    """The body's submodule that `compile` applies to, if not all of it."""
    cpu_substitutes: Sequence["Substitute"] = ()
    """Faster layers for float32 on a CPU. They are checked before they are used."""
    too_large_for_float16: Sequence[str] = ()
    """The body's submodules that stay in float32 then. They must convert their own inputs."""
    gpu_substitutes: Sequence["Substitute"] = ()
    """These are faster layers for a GPU, in any precision. They too are checked before use."""
    rescalable: Mapping[str, "torch.dtype"] = MappingProxyType({})
    """If float16 fails, these layers alone run in it, rescaled. Each hands on the type given."""
    is_from_factory: bool = False
    """A user's module may fail in half precision, or if its tensors have their channels last."""


class Workload(NamedTuple):
    """What lies ahead of a model."""

    samples: int = 0
    batches: BatchLimit | None = None
    """The size of a full batch, which all models of a pass share."""
    compile: Compile = False
    batches_per_shape: float = 0
    """About this many full batches of each shape will come in one pass."""


class FormUsed(NamedTuple):
    """This says how a model ran, and how far that was from plain float32 on the samples checked."""

    model: str
    precision: str
    is_rescaled: bool = False
    fast_path: str | None = None
    error: float | None = 0.0
    """This is None if the form overflowed on those samples."""

    def describe(self) -> str:
        form = f"{'rescaled ' * self.is_rescaled}{self.precision}"
        if self.fast_path:
            form += f" with {self.fast_path}"
        if self.error is None:
            return f"{self.model} in {form} (overflows)"
        return f"{self.model} in {form}" + (f" (error {self.error:.1e})" if self.error else "")


class Usage(NamedTuple):
    """This says how some rows were computed. The default describes no rows."""

    precisions: frozenset[str] = frozenset()
    forms: tuple[FormUsed, ...] = ()
    redone: int = 0
    """This many rows overflowed, and were computed again in float32."""

    def merge(self, other: "Usage") -> "Usage":
        forms = tuple(dict.fromkeys(self.forms + other.forms))
        return Usage(self.precisions | other.precisions, forms, self.redone + other.redone)

    @property
    def precision(self) -> str:
        return ", ".join(sorted(self.precisions))


class EncodedBatch(NamedTuple):
    values: NDArray[Any]
    """(B, *dimensions), finite, in the stored type."""
    stats: ChannelStats
    usage: Usage
    seconds: float = 0.0
    """How long the device took."""

    @property
    def precision(self) -> str:
        return self.usage.precision

    @staticmethod
    def joined(parts: Sequence["EncodedBatch"]) -> "EncodedBatch":
        if len(parts) == 1:
            return parts[0]
        values, stats, usages, seconds = zip(*parts, strict=True)
        merged = reduce(ChannelStats.merge, stats), reduce(Usage.merge, usages)
        return EncodedBatch(np.concatenate(values), *merged, sum(seconds))


class Model(Protocol):
    """Making one finds and hashes its weights; it imports no torch and loads nothing."""

    @property
    def description(self) -> Description: ...

    def load(self) -> Network: ...


Decode = Callable[[NDArray[Any]], NDArray[Any]]
"""From one sample's unscaled latents to (3, H, W) in about [0, 1], or to (channels, time)."""


class Vae(Model, Protocol):
    def load_decoder(self) -> "Decoder": ...
