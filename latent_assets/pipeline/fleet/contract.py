"""Where workers run, and what they and the driver tell each other.

The driver sends a `WorkerConfig`, then a `ShardAssignment` for each shard, then None. A worker
answers `Ready`,
then the events of its pass, then `Spent`. It may send `Logged` or an exception at any time.
"""

from typing import Any, NamedTuple, Protocol

from latent_assets.media import Loader
from latent_assets.pipeline.timings import Step
from latent_assets.recipe import Recipe
from latent_assets.sources import SourceContext
from latent_assets.store import PlannedShard


class Worker(Protocol):
    """`send` and `receive` raise `DiedError` if it is lost."""

    def send(self, message: object) -> None: ...

    def receive(self) -> Any: ...

    def kill(self) -> None:
        """Any thread may call it, to end another's wait."""

    def close(self) -> None: ...


class DeviceSlot(Protocol):
    """Room for one worker."""

    @property
    def name(self) -> str: ...

    @property
    def cores(self) -> int: ...

    @property
    def is_spare(self) -> bool:
        """A spare seat may never get room for its worker, so a run does not count on it."""

    def claim(self) -> bool:
        """False while another run has it."""

    def release(self) -> None: ...

    def start(self) -> Worker: ...


class WorkerConfig(NamedTuple):
    recipe: Recipe
    origin: SourceContext
    loader: Loader
    fingerprints: dict[str, str]
    """By column. A worker finds the weights itself, and they must be the driver's."""
    rows: dict[str, int]
    """By column: about how many this worker will encode."""
    cores: int = 1


class ShardAssignment(NamedTuple):
    shard: str
    planned: PlannedShard
    source_bytes: int
    columns: list[str]


class Ready(NamedTuple):
    """Its models are loaded."""


class Logged(NamedTuple):
    level: int
    message: str


class Spent(NamedTuple):
    seconds: dict[Step, float]
    is_on_gpu: bool
    decoders: int
