"""This module defines the interface between the pipeline and a model, and its result types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError
from latent_assets.models.memory import BatchLimit
from latent_assets.quantization import as_values
from latent_assets.recipe import Compile
from latent_assets.statistics import ChannelStats

if TYPE_CHECKING:
    import torch
    from torch.nn import Module

    from latent_assets.models.decoder import Decoder
    from latent_assets.models.fast_paths import Substitute


NO_TOKEN = -1
"""This token id pads the shorter texts of a batch."""

_SEQUENCES = ("time", "position")


@dataclass(frozen=True)
class Description:
    """A description says what a model computes. Making one needs only the model's files."""

    settings: dict[str, Any]
    """The settings decide the values, so they enter the column's fingerprint."""
    conventions: Conventions
    dimensions: tuple[str, ...]
    """One sample's axes have these names. One of them is `channel`, except for codes."""
    shape: tuple[int | None, ...] | None
    """A variable-length axis is None. The shape is None if only a forward pass reveals it."""
    is_posterior: bool = False
    """A posterior's channels are means followed by log-variances."""
    output_index: int = 0
    """If the network returns a tuple, the description is of the item with this index."""

    @property
    def sequence_axis(self) -> int | None:
        """Return the axis along which samples differ in length, if there is one."""
        return next((n for n, name in enumerate(self.dimensions) if name in _SEQUENCES), None)

    @property
    def is_discrete(self) -> bool:
        return self.conventions.get("discrete", False)

    @property
    def channel_axis(self) -> int:
        """Return the position of the channels among a batch's axes."""
        return self.dimensions.index("channel") + 1

    def statistics_of(self, stored: NDArray[Any]) -> ChannelStats:
        """Return the statistics of a batch on the host. Codes count as one channel."""
        if self.is_discrete:
            return ChannelStats.of(stored.reshape(-1, 1), channel_axis=1, is_posterior=False)
        return ChannelStats.of(as_values(stored), self.channel_axis, self.is_posterior)


class Network(NamedTuple):
    """A network is a loaded model, which starts in float32, on the CPU and in evaluation mode."""

    prepare: "Module"
    """This module turns (B, 3, H, W) in [0, 1], or a clip, into the body's input in float32."""
    body: "Module"
    """The body returns (B, *dimensions) or a tuple of such, and may be cast to half precision."""
    compiled_part: str = ""
    """`torch.compile` applies to this submodule, or to the whole body if the name is empty."""
    cpu_substitutes: Sequence["Substitute"] = ()
    """These faster layers are for float32 on a CPU, and are checked before they are used."""
    too_large_for_float16: Sequence[str] = ()
    """These submodules stay in float32 under float16, and must convert their own inputs."""
    gpu_substitutes: Sequence["Substitute"] = ()
    """These faster layers are for a GPU, in any precision, and are also checked before use."""
    rescalable: Mapping[str, "torch.dtype"] = MappingProxyType({})
    """If float16 fails, only these layers run in it, rescaled. Each maps to its output dtype."""
    is_from_factory: bool = False
    """A user's module may fail in half precision or in the channels-last memory format."""
    keeps_saved_types: bool = False
    """Such a body computes in float32, but holds its matrices as `saved_types.py` describes."""


class Workload(NamedTuple):
    """A workload says how much a model has to encode, which decides whether tuning pays off."""

    samples: int = 0
    batches: BatchLimit | None = None
    """This limit holds the size of a full batch, which all models of a pass share."""
    compile: Compile = False
    batches_per_shape: float = 0
    """About this many full batches of each shape will come in one pass."""


class FormUsed(NamedTuple):
    """This record says in which mode a model ran. `run --json` lists them under `forms`."""

    model: str
    precision: str
    is_rescaled: bool = False
    fast_path: str | None = None
    error: float | None = 0.0
    """The error is relative to float32 on the samples checked, or None if they overflowed."""

    def describe(self) -> str:
        form = f"rescaled {self.precision}" if self.is_rescaled else self.precision
        if self.fast_path:
            form += f" with {self.fast_path}"
        if self.error is None:
            return f"{self.model} in {form} (overflows)"
        return f"{self.model} in {form}" + (f" (error {self.error:.1e})" if self.error else "")


class Usage(NamedTuple):
    """A usage records the precisions and modes that computed some rows. The default is empty."""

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
    """The values are (B, *dimensions), finite, and in the stored type."""
    stats: ChannelStats
    usage: Usage
    seconds: float = 0.0
    """The device took this long to compute the batch."""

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
    """A model locates and hashes its weights on construction, and loads them only in `load`."""

    @property
    def description(self) -> Description: ...

    def load(self) -> Network: ...


class Vae(Model, Protocol):
    def load_decoder(self) -> "Decoder": ...


def moments_shape(conventions: Conventions, image_size: int | None) -> tuple[int | None, ...]:
    """Return one sample's shape. `image_size` is None for audio, whose length varies."""
    extent = [None] if image_size is None else [image_size // conventions["downsampling"]] * 2
    return 2 * conventions["latent_channels"], *extent


def require_multiple(size: int, step: int, reason: str) -> None:
    """Raise RecipeError unless the side of the crops is a multiple of the step a model needs."""
    if size % step:
        below = size - size % step
        nearest = " or ".join(str(side) for side in (below, below + step) if side)
        raise RecipeError(f"image.size is {size}, but {reason}. Use {nearest}.")
