"""Signs of life from a run, in its log and in its tags."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import dagster as dg

from latent_assets.pipeline import Observer, ShardReport, describe_rate

SECONDS_BETWEEN_REPORTS = 15
SECONDS_BETWEEN_BEATS = 30


@dg.resource(description="Touches the run twice a minute, so that one that is killed is noticed.")
def pulse(context: dg.InitResourceContext) -> Iterator[None]:
    instance, run, ended = context.instance, context.run, threading.Event()

    def beat() -> None:
        while instance and run and not ended.wait(SECONDS_BETWEEN_BEATS):
            now = datetime.now(UTC).isoformat(timespec="seconds")
            with suppress(Exception):  # a busy database must not silence the later beats
                instance.add_run_tags(run.run_id, {".dagster/latent_assets_alive": now})

    if instance and not instance.is_ephemeral:
        threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class LoggedProgress(Observer):
    """It passes everything on to another observer."""

    def __init__(self, context: dg.AssetExecutionContext, other: Observer, one: str) -> None:
        """`one` is what the rate of a slow run calls a single sample."""
        self._one = one
        self._context = context
        self._other = other
        self._total = self._done = self._samples = 0.0
        self._began = self._reported = time.monotonic()

    def work_found(self, source_bytes: int) -> None:
        self._other.work_found(source_bytes)
        self._total, self._done, self._samples = source_bytes, 0, 0
        self._began = time.monotonic()

    def advanced(self, samples: int, source_bytes: float) -> None:
        self._other.advanced(samples, source_bytes)
        self._done += source_bytes
        self._samples += samples
        if self._done and (now := time.monotonic()) - self._reported >= SECONDS_BETWEEN_REPORTS:
            self._reported, seconds = now, now - self._began
            share = min(self._done / (self._total or 1), 1)
            left = timedelta(seconds=round(seconds * (1 / share - 1)))
            rate = describe_rate(self._samples, seconds, self._one)
            self._context.log.info(
                f"{share:.0%}: {self._samples:,.0f} samples, {rate}, {left} left."
            )

    def shard_finished(self, report: ShardReport) -> None:
        self._other.shard_finished(report)
