"""What every model offers the pipeline."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]
    """All about the model that decides its values, and nothing else."""
    conventions: dict[str, Any]
    """What a reader of the values should know."""
    dimensions: tuple[str, ...]
    """The axes of one sample's output. One of them is `channel`."""
    is_posterior: bool = False
    """Whether the channels are means followed by log-variances."""


class Network(NamedTuple):
    """A loaded model: float32, on the CPU, in evaluation mode."""

    prepare: "Module"
    """From (B, 3, H, W) in [0, 1] to the body's input. It always runs in float32."""
    body: "Module"
    """From there to (B, *dimensions). It may be cast to half precision."""


class Model(Protocol):
    """Making one finds and hashes its weights; it imports no torch and loads nothing."""

    @property
    def description(self) -> Description: ...

    def load(self) -> Network: ...
