"""This module holds what the two ops do when a run executes them.

The first op encodes the run's shards, and the second publishes the store. Each calls the pipeline,
and tells Dagster of the results.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import dagster as dg
from pydantic import Field

from latent_assets.defs import metadata
from latent_assets.defs.checks import CHECKS, PSNR, Inspection
from latent_assets.defs.history import History
from latent_assets.defs.names import Names, shard_assets
from latent_assets.errors import LatentAssetsError, RunError, abridge, printable
from latent_assets.hashing import digest_json
from latent_assets.pipeline import (
    STAGES,
    Coverage,
    Observer,
    PreparedRecipe,
    ShardFailure,
    ShardReport,
    UsageTally,
    describe_rate,
    encode_shards,
    finished_shards,
    publish,
)
from latent_assets.sources import Stamp

Results = Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]

SECONDS_BETWEEN_REPORTS = 15
_MAX_FAILURES_SHOWN = 10


@dataclass
class RunState:
    """The steps that run in one process share this state. A step in another process starts anew."""

    prepared: PreparedRecipe
    observer: Observer = field(default_factory=Observer)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """Each shard that was just found up to date has its stamp here, for publishing to reuse."""
    coverage: Coverage | None = None
    """The step that publishes leaves its result here."""


class EncodeConfig(dg.Config):
    rehash: bool = Field(False, description="Hash every file, whatever its size and time stamp.")
    previews: bool = Field(True, description="Draw a few samples, and check their PSNR.")
    shards: list[str] = Field([], description="Do these shards too, before the run's partitions.")


class EncodeStep:
    """This step encodes the selected `assets`, or only runs checks if no asset is selected."""

    def __init__(
        self, context: dg.AssetExecutionContext, config: EncodeConfig, state: RunState, names: Names
    ) -> None:
        self._context, self._config, self._state, self._names = context, config, state, names
        self._prepared, recipe = state.prepared, state.prepared.recipe
        self._history = History(context.instance, recipe, names)
        self._is_partitioned = context.has_partition_key or context.has_partition_key_range
        partitions = context.assets_def.partitions_def
        self._is_dynamic = isinstance(partitions, dg.DynamicPartitionsDefinition)
        self.assets = [
            a for a in shard_assets(recipe) if names.key(a) in context.selected_asset_keys
        ]
        self._checks = [c for c in CHECKS if c.key(names) in context.selected_asset_check_keys]
        self._held_back: dict[str, list[metadata.ShardRecord]] = {a: [] for a in self.assets}
        earlier = self._history.read_note("failed_checks") or ()
        self._inspection = Inspection(self._prepared, self._checks, self._wants_preview, earlier)

    def encode(self) -> Results:
        """Encode the shards. Dagster records the run's own partitions only when the step ends."""
        try:
            failures = self._encode_shards()
            check_results = self._conclude()
            if failures:
                yield from check_results
                raise RunError(abridge(failures, _MAX_FAILURES_SHOWN, separator="\n"))
        except BaseException:
            # A failed step materializes nothing by itself, yet these shards are committed.
            for records in self._held_back.values():
                for record in records:
                    self._context.log_event(record.as_event(self._names))
            raise
        for asset, records in self._held_back.items():
            key = self._names.key(asset)
            for record in records:
                self._context.add_asset_metadata(record.values, key, record.shard)
            # Dagster takes one data version for all partitions of a range.
            versions = sorted(record.data_version for record in records)
            version = versions[0] if len(versions) == 1 else digest_json(versions)
            yield dg.MaterializeResult(asset_key=key, data_version=dg.DataVersion(version))
        yield from check_results

    def check_finished_shards(self) -> Results:
        """Run the selected checks on what the store holds, and encode nothing."""
        shards = self._shards() if self._is_partitioned else self._prepared.shards
        for report in finished_shards(self._prepared, shards):
            self._inspection.inspect(report, is_last=False)
        if not self._inspection.checked:
            raise RunError(
                "no shard is up to date, so there is nothing to check. Materialize some."
            )
        yield from self._conclude()

    def _encode_shards(self) -> list[str]:
        """Encode, check and record each shard. Return a message for each one that fails."""
        prepared, stamps, log = self._prepared, self._state.stamps, self._context.log
        shards, own = self._shards(), set(self._context.partition_keys)
        stages = [stage for stage in STAGES if stage in self.assets]
        observer = _LoggedProgress(log.info, self._state.observer, prepared.modality.one_sample)
        failures, usage = [], UsageTally()
        results = encode_shards(
            prepared, shards, stages, observer, rehash=self._config.rehash, stamps=stamps
        )
        with closing(results):
            for number, result in zip(range(1, len(shards) + 1), results, strict=True):
                stamps.pop(result.shard, None)
                if isinstance(result, ShardFailure):
                    failures.append(f"shard {result.shard} failed: {result.reason}")
                    log.error(printable(failures[-1]))
                    self._inspection.note_failure(result)
                    continue
                if result.stamp:
                    stamps[result.shard] = result.stamp
                usage.add(result)
                previews = self._inspection.inspect(result, is_last=number == len(shards))
                self._record(result, previews, is_own=result.shard in own)
        for summary in (usage.describe(), prepared.timings.describe(prepared.recipe)):
            if summary:
                log.info(printable(summary))
        return failures

    def _record(self, report: ShardReport, previews: metadata.Metadata, is_own: bool) -> None:
        """Record a shard now, or at the step's end if it is one of the run's own partitions."""
        table, encoded = report.table, max(map(report.encoded, STAGES))
        summary = (
            f"Shard {report.shard}: {len(table.keys):,} samples, "
            f"{encoded:,} encoded, {len(table.rejects):,} rejected."
        )
        # A line in the log costs milliseconds, so a shard that is recorded now gets only its event.
        if is_own and encoded:
            self._context.log.info(summary)
        for asset in self.assets:
            record = metadata.of_shard(asset, report)
            record.values.update(previews.get(asset, {}))
            if is_own:
                self._held_back[asset].append(record)
            else:
                self._context.log_event(record.as_event(self._names, summary))

    def _shards(self) -> list[str]:
        """Return the shards of the config and of the run's partitions."""
        context, known = self._context, self._prepared.shards
        if not self._is_partitioned:
            if self._is_dynamic:  # Without a daemon, no sensor has added the partitions.
                self._history.add_partitions(known, removes_others=False)
            raise RunError(
                "these assets are partitioned. Give a partition or a range of them, from "
                f"{min(known, key=int)} to {max(known, key=int)}."
            )
        if not context.partition_keys:
            first, last = context.partition_key_range
            raise RunError(f"the range {first}...{last} holds no shard. Give the lower one first.")
        shards = list(dict.fromkeys([*self._config.shards, *context.partition_keys]))
        if unknown := [shard for shard in shards if shard not in known]:
            raise RunError(f"the source has no shard {abridge(unknown)}.")
        return shards

    def _wants_preview(self, report: ShardReport) -> bool:
        if not self.assets:
            return PSNR in self._checks
        # Dynamic partitions imply a UI. Without one, a run with no new rows must not import torch.
        is_new = any(column.encoded for column in report.columns)
        return self._config.previews and bool(report.columns) and (is_new or self._is_dynamic)

    def _conclude(self) -> list[dg.AssetCheckResult]:
        self._history.write_note("failed_checks", self._inspection.recheck_earlier_failures())
        return self._inspection.results(self._names)


def publish_step(state: RunState) -> dg.MaterializeResult[Any]:
    """Publish the store if it is complete, and return the result of `channel_stats`."""
    with explained():
        state.coverage = coverage = publish(state.prepared, state.stamps)
        values, version = metadata.of_store(coverage, state.prepared)
    state.observer.surveyed(coverage)
    check = dg.AssetCheckResult(passed=coverage.complete, description=coverage.describe())
    return dg.MaterializeResult(
        metadata=values, data_version=dg.DataVersion(version), check_results=[check]
    )


class _LoggedProgress(Observer):
    """This observer logs a run's progress and time left, and passes each call on to `other`."""

    def __init__(self, log: Callable[[str], None], other: Observer, one_sample: str) -> None:
        """A slow run gives its rate in seconds for `one_sample`, such as "an image"."""
        self._log, self._other, self._one_sample = log, other, one_sample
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
        now = time.monotonic()
        if self._done and now - self._reported >= SECONDS_BETWEEN_REPORTS:
            self._reported, seconds = now, now - self._began
            share = min(self._done / (self._total or 1), 1)
            left = timedelta(seconds=round(seconds * (1 / share - 1)))
            rate = describe_rate(self._samples, seconds, self._one_sample)
            self._log(f"{share:.0%}: {self._samples:,.0f} samples, {rate}, {left} left.")

    def shard_finished(self, report: ShardReport) -> None:
        self._other.shard_finished(report)


class ExplainedFailure(dg.Failure):
    """This failure shows an error's message with escapes, and keeps the error for the caller."""

    def __init__(self, error: LatentAssetsError) -> None:
        super().__init__(printable(str(error)), allow_retries=False)
        self.error = error


@contextmanager
def explained() -> Iterator[None]:
    """Show an error that the user can mend as the failure's description."""
    try:
        yield
    except LatentAssetsError as error:
        # Dagster shows a cause's message too, and does not escape it.
        is_printable = printable(str(error)) == str(error)
        raise ExplainedFailure(error) from (error if is_printable else None)
