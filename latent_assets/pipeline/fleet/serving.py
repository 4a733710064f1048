"""What a worker's process does: it loads the models once, and encodes the shards it is given."""

import logging
import os
import socket
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue

from latent_assets.errors import LatentAssetsError, Lines, ModelError, RunError
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.table import producers_of
from latent_assets.pipeline.columns.tf32 import in_float32
from latent_assets.pipeline.fleet.contract import (
    Logged,
    Ready,
    ShardAssignment,
    Spent,
    WorkerConfig,
)
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.processes import Channel, DiedError
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.infer import load_models
from latent_assets.pipeline.stages.overlap import run_pass
from latent_assets.sources import Stamp
from latent_assets.store import Ledger


class _Driver(logging.Handler):
    """Every thread may send to it, and it gets the log."""

    def __init__(self) -> None:
        super().__init__()
        self._channel = Channel.to_parent()
        self._sending = threading.Lock()
        self.orders: SimpleQueue[ShardAssignment | None] = SimpleQueue()
        self.briefing: WorkerConfig = self._channel.receive()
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
        """The driver's claim on the device ends with the driver, and so must this process."""
        try:
            while True:
                self.orders.put(self._channel.receive())
        finally:
            os._exit(1)


def serve() -> None:
    try:
        driver = _Driver()
    except DiedError:
        return
    logger = logging.getLogger("latent_assets")
    logger.setLevel(logging.INFO)
    logger.addHandler(driver)
    try:
        driver.send(_work(driver))
    except (LatentAssetsError, OSError) as error:
        driver.send(error)
    except Exception:  # another library's may not survive pickling
        driver.send(RunError(Lines("a worker failed:", *traceback.format_exc().splitlines())))


def _work(driver: _Driver) -> Spent:
    briefing = driver.briefing
    prepared = _job_of(briefing)
    producers = {producer.column.name: producer for producer in prepared.producers}

    def tasks() -> Iterator[WriteTask]:
        while order := driver.orders.get():
            prepared.shards[order.shard] = order.planned
            # The read stage checks the files itself, as this machine may see other inode numbers.
            yield WriteTask(
                order.shard,
                Stamp("", order.source_bytes),
                [producers[name] for name in order.columns],
            )

    models = ModelPool(prepared.recipe, device=None)
    with prepared.timings.timing("start_up"):
        batching = load_models(
            models, {producers[name]: rows for name, rows in briefing.rows.items()}
        )
    # Only now, since a worker that is not needed after all is killed, and would leave its lease.
    with (
        prepared.lease,
        DecodePool(prepared.loader, prepared.recipe.num_workers, briefing.cores) as decoders,
    ):
        driver.send(Ready())
        end_tasks = partial(driver.orders.put, None)
        for event in run_pass(prepared, tasks(), models, decoders, batching, end_tasks):
            driver.send(event)
    prepared.timings.add("start_up", models.seconds_choosing)
    return Spent(prepared.timings.seconds, models.is_on_gpu, decoders.workers)


def _job_of(briefing: WorkerConfig) -> PreparedRecipe:
    recipe, machine = briefing.recipe, socket.gethostname()
    ledger, producers = Ledger(recipe.store), []
    for producer in producers_of(recipe):
        # The driver has decided for which columns float32 stands in for tf32.
        is_as_asked = producer.column.fingerprint == briefing.fingerprints.get(producer.column.name)
        producers.append(producer if is_as_asked else in_float32(producer))
    source = briefing.origin.root
    for place, is_seen in [(ledger.path, ledger.exists()), (source, source.is_dir())]:
        if not is_seen:
            raise RunError(f"{machine} cannot see {place}. Every node needs the same mounts.")
    for column in (producer.column for producer in producers):
        if column.fingerprint != briefing.fingerprints.get(column.name):
            raise ModelError(
                f"on {machine}, {column.name} would get other values than here. "
                "Give every node the same weights and the same release."
            )
    return PreparedRecipe(recipe, ledger, producers, briefing.origin, briefing.loader, shards={})
