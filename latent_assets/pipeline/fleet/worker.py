"""A worker is a process that loads the models once, and encodes the shards that it is sent.

The driver sends a `WorkerConfig`, then a `ShardAssignment` for each shard, and last None. The
worker answers `Ready`, then the events of its pass, and last `Done`. It may send `Logged` or an
exception at any time.
"""

import logging
import os
import socket
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from latent_assets.errors import LatentAssetsError, Lines, ModelError, RunError
from latent_assets.media import Loader
from latent_assets.models.host import allow_tuning
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.table import in_float32, producers_of
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.overlap import run_pass
from latent_assets.pipeline.timings import Step
from latent_assets.processes import Channel, DiedError
from latent_assets.recipe import Recipe
from latent_assets.sources import SourceContext, Stamp
from latent_assets.store import Ledger, PlannedShard


class WorkerConfig(NamedTuple):
    recipe: Recipe
    origin: SourceContext
    loader: Loader
    fingerprints: dict[str, str]
    """A worker finds the weights itself, and must arrive at these fingerprints of the columns."""
    rows: dict[str, int]
    """The worker will encode about this many rows of each column."""
    cores: int = 1


class ShardAssignment(NamedTuple):
    shard: str
    planned: PlannedShard
    stamp: Stamp
    columns: list[str]


class Ready(NamedTuple):
    """The worker has loaded its models."""


class Logged(NamedTuple):
    level: int
    message: str


class Done(NamedTuple):
    seconds: dict[Step, float]
    is_on_gpu: bool
    decode_workers: int


class _DriverLink(logging.Handler):
    """Every thread may send to the driver through this link, which also forwards the log."""

    def __init__(self) -> None:
        super().__init__()
        self._channel = Channel.to_parent()
        self._sending = threading.Lock()
        self.assignments: SimpleQueue[ShardAssignment | None] = SimpleQueue()
        self.config: WorkerConfig = self._channel.receive()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        try:
            with self._sending:
                self._channel.send(message)
        except DiedError:
            os._exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Logged(record.levelno, record.getMessage()))

    def _listen(self) -> None:
        try:
            while True:
                self.assignments.put(self._channel.receive())
        finally:
            os._exit(1)  # The driver has exited, so its lock on the device is released.


def serve() -> None:
    """Run the worker's process."""
    try:
        driver = _DriverLink()
    except DiedError:
        return
    logger = logging.getLogger("latent_assets")
    logger.setLevel(logging.INFO)
    logger.addHandler(driver)
    try:
        driver.send(_encode(driver, _prepare(driver.config)))
    except (LatentAssetsError, OSError) as error:
        driver.send(error)
    except Exception:  # Another library's exception may not survive pickling.
        driver.send(RunError(Lines("a worker failed:", *traceback.format_exc().splitlines())))


def _prepare(config: WorkerConfig) -> PreparedRecipe:
    """Find the models on this machine, and check that it sees what the driver sees."""
    machine, ledger, source = socket.gethostname(), Ledger(config.recipe.store), config.origin.root
    producers = producers_of(config.recipe)
    for place, is_seen in [(ledger.path, ledger.exists()), (source, source.is_dir())]:
        if not is_seen:
            raise RunError(f"{machine} cannot see {place}. Every node needs the same mounts.")
    for number, producer in enumerate(producers):
        # The driver's fingerprints show which tf32 columns it has switched to float32.
        choices = {each.column.fingerprint: each for each in (producer, in_float32(producer))}
        if not (chosen := choices.get(config.fingerprints.get(producer.column.name, ""))):
            raise ModelError(
                f"on {machine}, {producer.column.name} would get other values than here. "
                "Give every node the same weights and the same release."
            )
        producers[number] = chosen
    return PreparedRecipe(config.recipe, ledger, producers, config.origin, config.loader, shards={})


def _encode(driver: _DriverLink, prepared: PreparedRecipe) -> Done:
    config, producers = driver.config, {each.column.name: each for each in prepared.producers}

    def tasks() -> Iterator[WriteTask]:
        for shard, planned, stamp, columns in iter(driver.assignments.get, None):
            prepared.shards[shard] = planned
            yield WriteTask(shard, stamp, [producers[name] for name in columns])

    allow_tuning()
    models = ModelPool(prepared.recipe, device=None)
    with prepared.timings.timing("start_up"):
        models.load({producers[name]: rows for name, rows in config.rows.items()})
    pool = DecodePool(prepared.loader, prepared.recipe.num_workers, config.cores)
    # Take the lease only now: a surplus worker is killed while loading, and would leak its lease.
    with prepared.lease, pool:
        driver.send(Ready())
        end_tasks = partial(driver.assignments.put, None)
        for event in run_pass(prepared, tasks(), models, pool, end_tasks):
            driver.send(event)
    prepared.timings.add("start_up", models.seconds_choosing)
    return Done(prepared.timings.seconds, models.is_on_gpu, pool.workers)
