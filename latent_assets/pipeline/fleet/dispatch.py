"""Hands shards to workers as they come free, and a lost worker's shards to others."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from latent_assets.errors import RunError
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.fleet.contract import (
    DeviceSlot,
    Logged,
    Ready,
    ShardAssignment,
    Spent,
    Worker,
    WorkerConfig,
)
from latent_assets.pipeline.fleet.devices import SECONDS_BETWEEN_CLAIMS, WAITING
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.processes import DiedError
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.overlap import Advanced, Events, Finished

logger = logging.getLogger(__name__)

MAX_LOSSES = 3
"""Of workers that held one shard, or of those that one seat started in vain."""
SECONDS_OF_PATIENCE = 20
"""Then a worker that is not ready holds back no other: Ray may have no room for it."""

_News = Advanced | Finished | Logged | Exception


class Fleet:
    """For one pass. A thread tends each seat, and starts a worker if there is a shard for it."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        seats: Sequence[DeviceSlot],
        rows: Mapping[ColumnProducer, int],
    ) -> None:
        self._prepared = prepared
        self._seats = seats
        self._seats_counted_on = counted_on = sum(not seat.is_spare for seat in seats)
        self._briefing = WorkerConfig(
            prepared.recipe,
            prepared.origin,
            prepared.loader,
            fingerprints={o.column.name: o.column.fingerprint for o in prepared.producers},
            rows={producer.column.name: count // counted_on for producer, count in rows.items()},
        )
        self._news: SimpleQueue[_News] = SimpleQueue()
        self._spent: list[Spent] = []
        # It guards all that follows.
        self._change = threading.Condition()
        self._waiting: deque[WriteTask] = deque()
        self._losses: Counter[str] = Counter()
        self._starting: dict[Worker, float] = {}
        """It gives the time until which each is expected to be ready."""
        self._working: set[Worker] = set()
        self._taken_by_others: set[str] = set()
        self._seats_left = counted_on
        self._is_over = False

    def run(self, tasks: Sequence[WriteTask]) -> Events:
        self._waiting.extend(tasks)
        threads = [threading.Thread(target=self._tend, args=[s], daemon=True) for s in self._seats]
        unfinished = len(tasks)
        try:
            for thread in threads:
                thread.start()
            while unfinished:
                news = self._next_news()
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, Logged):
                    logger.log(news.level, "%s", news.message)
                    continue
                unfinished -= isinstance(news, Finished)
                yield news
        finally:
            with self._change:
                self._is_over = True
                self._change.notify_all()
                for worker in [*self._starting, *(self._working if unfinished else ())]:
                    worker.kill()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        for spent in self._spent:
            self._prepared.timings.take_in(*spent, share=1 / len(self._spent))

    def _next_news(self) -> _News:
        try:
            return self._news.get(timeout=3 * SECONDS_OF_PATIENCE)
        except Empty:
            if self._starting and not self._working:
                doubt = ", or Ray has no room for them" * bool(self._prepared.recipe.ray)
                logger.warning("No worker is ready. They are loading%s.", doubt)
            return Advanced(0, 0)

    def _tend(self, seat: DeviceSlot) -> None:
        try:
            vain_starts = 0
            while vain_starts < MAX_LOSSES and (worker := self._hire(seat)):
                with closing(worker):
                    vain_starts = 0 if self._employ(worker, seat) else vain_starts + 1
                seat.release()
            with self._change:
                self._seats_left -= not seat.is_spare
                if not (self._seats_left or self._working or self._is_over):
                    raise RunError(
                        "the workers keep dying before they have loaded the models, perhaps for "
                        "lack of memory. Finished shards are kept."
                    )
        except Exception as error:
            self._news.put(error)
        finally:
            seat.release()

    def _hire(self, seat: DeviceSlot) -> Worker | None:
        with self._change:
            while True:
                if self._is_over:
                    return None
                now = time.monotonic()
                expected = sum(now < deadline for deadline in self._starting.values())
                is_needed = len(self._waiting) > expected
                if is_needed and seat.claim():
                    patience = 0 if seat.is_spare else SECONDS_OF_PATIENCE
                    self._starting[worker := seat.start()] = now + patience
                    return worker
                if is_needed and seat.name not in self._taken_by_others:
                    self._taken_by_others.add(seat.name)
                    self._news.put(Logged(logging.INFO, WAITING % seat.name))
                self._change.wait(SECONDS_BETWEEN_CLAIMS)

    def _employ(self, worker: Worker, seat: DeviceSlot) -> bool:
        """Until the pass is over or the worker is lost. False if it never became ready."""
        held: dict[str, WriteTask] = {}
        try:
            with suppress(DiedError):
                worker.send(self._briefing._replace(cores=seat.cores))
                while not isinstance(message := worker.receive(), Spent):
                    if isinstance(message, Ready):
                        with self._change:
                            del self._starting[worker]
                            self._working.add(worker)
                    else:
                        self._news.put(message)
                    if isinstance(message, Finished):
                        del held[message.shard]
                    if isinstance(message, Ready | Finished):
                        self._keep_busy(worker, held)
                self._spent.append(message)
            return worker in self._working
        finally:
            self._dismiss(worker, seat, held)

    def _keep_busy(self, worker: Worker, held: dict[str, WriteTask]) -> None:
        """A second shard is read while the first is encoded, unless others may be left without."""
        with self._change:
            self._change.wait_for(lambda: held or self._waiting or self._is_over)
            new: list[WriteTask] = []
            while not self._is_over and self._waiting and self._may_add_to(held):
                new.append(task := self._waiting.popleft())
                held[task.shard] = task
        for task in new:
            columns = [producer.column.name for producer in task.producers]
            worker.send(
                ShardAssignment(
                    task.shard, self._prepared.shards[task.shard], task.stamp.source_bytes, columns
                )
            )
        if not held:
            worker.send(None)

    def _may_add_to(self, held: Mapping[str, WriteTask]) -> bool:
        # A shard that may have killed a worker goes alone, so that no other shares its blame.
        has_suspect = any(self._losses[shard] for shard in [*held, self._waiting[0].shard])
        is_plenty = len(self._waiting) >= self._seats_counted_on
        return not held or (len(held) == 1 and is_plenty and not has_suspect)

    def _dismiss(self, worker: Worker, seat: DeviceSlot, held: Mapping[str, WriteTask]) -> None:
        with self._change:
            self._starting.pop(worker, None)
            self._working.discard(worker)
            self._change.notify_all()
            if self._is_over:
                return
            shards = f" with shard {' and '.join(held)}" if held else ""
            self._news.put(Logged(logging.WARNING, f"The worker on {seat.name} was lost{shards}."))
            for shard, task in held.items():
                self._losses[shard] += 1
                if self._losses[shard] < MAX_LOSSES:
                    self._waiting.appendleft(task)
                    continue
                reason = f"{MAX_LOSSES} workers died with it, perhaps for lack of memory."
                self._news.put(Finished(shard, RunError(reason), {}))
