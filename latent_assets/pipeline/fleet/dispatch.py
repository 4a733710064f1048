"""The driver assigns shards to free workers, and requeues the shards of a worker that dies."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from latent_assets.errors import RunError, get_logger
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.fleet.devices import SECONDS_BETWEEN_CLAIMS, WAITING
from latent_assets.pipeline.fleet.worker import Done, Logged, Ready, ShardAssignment, WorkerConfig
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.overlap import Advanced, Events, Finished
from latent_assets.processes import DiedError

logger = get_logger(__name__)

# Give up on a shard after this many workers die with it, and on a slot after as many fail to start.
MAX_LOSSES = 3
# If a worker is not ready in this time, other slots may start theirs, as Ray may never schedule it.
SECONDS_TO_START = 20


class Worker(Protocol):
    """`send` and `receive` raise `DiedError` once the worker is lost. Any thread may `kill` it."""

    def send(self, message: object) -> None: ...
    def receive(self) -> Any: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


class DeviceSlot(Protocol):
    """A slot is room for one worker. `claim` returns False while another run has the slot."""

    name: str
    cores: int
    is_spare: bool
    """A spare slot's worker may never be scheduled, so the run does not rely on it."""

    def claim(self) -> bool: ...
    def release(self) -> None: ...
    def start(self) -> Worker: ...


class Fleet:
    """A fleet runs one pass. Each slot has a thread, which starts a worker if a shard waits."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        slots: Sequence[DeviceSlot],
        rows: Mapping[ColumnProducer, int],
    ) -> None:
        self._prepared = prepared
        self._slots = slots
        self._regular_slots = sum(not slot.is_spare for slot in slots)
        self._config = WorkerConfig(
            prepared.recipe,
            prepared.origin,
            prepared.loader,
            fingerprints={p.column.name: p.column.fingerprint for p in prepared.producers},
            rows={p.column.name: count // self._regular_slots for p, count in rows.items()},
        )
        self._events: SimpleQueue[Advanced | Finished | Logged | Exception] = SimpleQueue()
        self._done: list[Done] = []
        self._change = threading.Condition()  # This guards all the attributes below.
        self._waiting: deque[WriteTask] = deque()
        self._losses: Counter[str] = Counter()
        self._starting: dict[Worker, float] = {}  # The values are start-up deadlines.
        self._working: set[Worker] = set()
        self._taken_by_others: set[str] = set()
        self._slots_left = self._regular_slots
        self._is_over = False

    def run(self, tasks: Sequence[WriteTask]) -> Events:
        self._waiting.extend(tasks)
        threads = [
            threading.Thread(target=self._run_slot, args=[s], daemon=True) for s in self._slots
        ]
        unfinished = len(tasks)
        try:
            for thread in threads:
                thread.start()
            while unfinished:
                event = self._next_event()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Logged):
                    logger.log(event.level, "%s", event.message)
                    continue
                if isinstance(event, Finished):
                    unfinished -= 1
                yield event
        finally:
            with self._change:
                self._is_over = True
                self._change.notify_all()
                for worker in [*self._starting, *(self._working if unfinished else ())]:
                    worker.kill()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        timings, count = self._prepared.timings, len(self._done)
        for done in self._done:  # The workers ran side by side, so their times are averaged.
            for step, seconds in done.seconds.items():
                timings.add(step, seconds / count)
            timings.is_on_gpu |= done.is_on_gpu
            timings.decode_workers = done.decode_workers * count

    def _next_event(self) -> Advanced | Finished | Logged | Exception:
        try:
            return self._events.get(timeout=3 * SECONDS_TO_START)
        except Empty:
            if self._starting and not self._working:
                or_else = ", or Ray has no room for them" if self._prepared.recipe.ray else ""
                logger.warning("No worker is ready. They are loading%s.", or_else)
            return Advanced(0, 0)

    def _run_slot(self, slot: DeviceSlot) -> None:
        """Run one worker after another in this slot, until the pass is over or they keep dying."""
        try:
            failed_starts = 0
            while failed_starts < MAX_LOSSES and (worker := self._start_when_needed(slot)):
                with closing(worker):
                    failed_starts = 0 if self._drive(worker, slot) else failed_starts + 1
                slot.release()
            with self._change:
                if not slot.is_spare:
                    self._slots_left -= 1
                if not (self._slots_left or self._working or self._is_over):
                    raise RunError(
                        "the workers keep dying before they have loaded the models, perhaps for "
                        "lack of memory. Finished shards are kept."
                    )
        except Exception as error:
            self._events.put(error)
        finally:
            slot.release()

    def _start_when_needed(self, slot: DeviceSlot) -> Worker | None:
        """Start a worker once a shard needs one and the slot is free, unless the pass ends."""
        with self._change:
            while not self._is_over:
                now = time.monotonic()
                expected = sum(now < deadline for deadline in self._starting.values())
                is_needed = len(self._waiting) > expected
                if is_needed and slot.claim():
                    worker = slot.start()
                    self._starting[worker] = now if slot.is_spare else now + SECONDS_TO_START
                    return worker
                if is_needed and slot.name not in self._taken_by_others:
                    self._taken_by_others.add(slot.name)
                    self._events.put(Logged(logging.INFO, WAITING % slot.name))
                self._change.wait(SECONDS_BETWEEN_CLAIMS)
        return None

    def _drive(self, worker: Worker, slot: DeviceSlot) -> bool:
        """Give the worker shards until it is done or lost. Return whether it ever became ready."""
        held: dict[str, WriteTask] = {}
        try:
            with suppress(DiedError):
                worker.send(self._config._replace(cores=slot.cores))
                while not isinstance(message := worker.receive(), Done):
                    if isinstance(message, Ready):
                        with self._change:
                            del self._starting[worker]
                            self._working.add(worker)
                    else:
                        self._events.put(message)
                    if isinstance(message, Finished):
                        del held[message.shard]
                    if isinstance(message, Ready | Finished):
                        self._assign_shards(worker, held)
                self._done.append(message)
            return worker in self._working
        finally:
            self._remove(worker, slot, held)

    def _assign_shards(self, worker: Worker, held: dict[str, WriteTask]) -> None:
        """Assign the worker a shard, and a second to prefetch if enough are left for all slots."""
        with self._change:
            self._change.wait_for(lambda: held or self._waiting or self._is_over)
            new: list[WriteTask] = []
            while not self._is_over and self._waiting and self._may_add_to(held):
                task = self._waiting.popleft()
                new.append(task)
                held[task.shard] = task
        for task in new:
            # The worker checks the files itself, since its machine may see other inode numbers.
            stamp, planned = task.stamp._replace(statuses=b""), self._prepared.shards[task.shard]
            columns = [producer.column.name for producer in task.producers]
            worker.send(ShardAssignment(task.shard, planned, stamp, columns))
        if not held:
            worker.send(None)

    def _may_add_to(self, held: Mapping[str, WriteTask]) -> bool:
        # A shard that may have killed a worker runs alone, so another crash blames no other shard.
        has_suspect = any(self._losses[shard] for shard in [*held, self._waiting[0].shard])
        is_plenty = len(self._waiting) >= self._regular_slots
        return not held or (len(held) == 1 and is_plenty and not has_suspect)

    def _remove(self, worker: Worker, slot: DeviceSlot, held: Mapping[str, WriteTask]) -> None:
        """Forget a worker that has ended, and put the shards that it held back in the queue."""
        with self._change:
            self._starting.pop(worker, None)
            self._working.discard(worker)
            self._change.notify_all()
            if self._is_over:
                return
            shards = f" with shard {' and '.join(held)}" if held else ""
            self._events.put(
                Logged(logging.WARNING, f"The worker on {slot.name} was lost{shards}.")
            )
            for shard, task in held.items():
                self._losses[shard] += 1
                if self._losses[shard] < MAX_LOSSES:
                    self._waiting.appendleft(task)
                else:
                    reason = f"{MAX_LOSSES} workers died with it, perhaps for lack of memory."
                    self._events.put(Finished(shard, RunError(reason), {}))
