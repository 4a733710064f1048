"""The `encode` op runs the pipeline over a run's shards, and tells Dagster of each result."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from typing import Any

import dagster as dg
from pydantic import Field

from latent_assets.defs import metadata
from latent_assets.defs.checks import CHECKS, PSNR, Inspection
from latent_assets.defs.history import History
from latent_assets.defs.names import Names, shard_assets
from latent_assets.defs.resources import RunState
from latent_assets.errors import RunError, abridge, printable
from latent_assets.hashing import digest_json
from latent_assets.pipeline import (
    STAGES,
    Observer,
    ShardFailure,
    ShardReport,
    UsageTally,
    describe_rate,
    encode_shards,
    finished_shards,
)

Results = Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]

SECONDS_BETWEEN_REPORTS = 15
_MAX_FAILURES_SHOWN = 10


class EncodeConfig(dg.Config):
    rehash: bool = Field(False, description="Hash every file, whatever its size and time stamp.")
    previews: bool = Field(True, description="Draw a few samples, and check their PSNR.")
    shards: list[str] = Field([], description="Shards to do first, besides the run's partitions.")


class EncodeStep:
    """One execution of the op encodes the selected `assets`, or runs checks if there are none."""

    def __init__(
        self, context: dg.AssetExecutionContext, config: EncodeConfig, state: RunState, names: Names
    ) -> None:
        self._context, self._config, self._state, self._names = context, config, state, names
        self._prepared, recipe = state.prepared, state.prepared.recipe
        self._history = History(context.instance, recipe, names)
        self._is_partitioned = context.has_partition_key or context.has_partition_key_range
        self.assets = [
            a for a in shard_assets(recipe) if names.key(a) in context.selected_asset_keys
        ]
        self._checks = [c for c in CHECKS if c.key(names) in context.selected_asset_check_keys]
        self._held_back: dict[str, list[metadata.ShardRecord]] = {a: [] for a in self.assets}

    def encode(self) -> Results:
        """Encode the shards. Dagster records the run's own partitions only when the step ends."""
        inspection = self._start_inspection(self._wants_preview)
        try:
            failures = self._encode_shards(inspection)
            check_results = self._conclude(inspection)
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
        inspection = self._start_inspection(lambda _: PSNR in self._checks)
        shards = self._shards() if self._is_partitioned else self._prepared.shards
        for report in finished_shards(self._prepared, shards):
            inspection.inspect(report, is_last=False)
        if not inspection.checked:
            raise RunError(
                "no shard is up to date, so there is nothing to check. Materialize some."
            )
        yield from self._conclude(inspection)

    def _encode_shards(self, inspection: Inspection) -> list[str]:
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
                    inspection.note_failure(result)
                    continue
                if result.stamp:
                    stamps[result.shard] = result.stamp
                if encoded := max(map(result.encoded, STAGES)):
                    log.info(
                        f"Shard {result.shard}: {len(result.table.keys):,} samples, "
                        f"{encoded:,} encoded, {len(result.table.rejects):,} rejected."
                    )
                usage.add(result)
                previews = inspection.inspect(result, is_last=number == len(shards))
                for asset in self.assets:
                    record = metadata.of_shard(asset, result)
                    record.values.update(previews.get(asset, {}))
                    if result.shard in own:
                        self._held_back[asset].append(record)
                    else:
                        self._context.log_event(record.as_event(self._names))
        for summary in (usage.describe(), prepared.timings.describe(prepared.recipe)):
            if summary:
                log.info(printable(summary))
        return failures

    def _shards(self) -> list[str]:
        context = self._context
        if not self._is_partitioned:
            raise RunError("these assets are partitioned. Give a partition or a range of them.")
        if not context.partition_keys:
            first, last = context.partition_key_range
            raise RunError(f"the range {first}...{last} holds no shard. Give the lower one first.")
        shards = list(dict.fromkeys([*self._config.shards, *context.partition_keys]))
        if unknown := [shard for shard in shards if shard not in self._prepared.shards]:
            raise RunError(f"the source has no shard {abridge(unknown)}.")
        return shards

    def _wants_preview(self, report: ShardReport) -> bool:
        # Outside the UI, a run without new rows must not import torch.
        partitions = self._context.assets_def.partitions_def
        is_in_ui = isinstance(partitions, dg.DynamicPartitionsDefinition)
        is_new = any(column.encoded for column in report.columns)
        return self._config.previews and bool(report.columns) and (is_new or is_in_ui)

    def _start_inspection(self, draws: Callable[[ShardReport], bool]) -> Inspection:
        earlier = self._history.read_note("failed_checks") or ()
        return Inspection(self._prepared, self._checks, draws, earlier)

    def _conclude(self, inspection: Inspection) -> list[dg.AssetCheckResult]:
        self._history.write_note("failed_checks", inspection.recheck_earlier_failures())
        return inspection.results(self._names)


class _LoggedProgress(Observer):
    """This observer logs a run's share done, rate and time left, and tells another observer too."""

    def __init__(self, log: Callable[[str], None], other: Observer, one_sample: str) -> None:
        """`one_sample` is what the rate of a slow run calls a single sample."""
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
