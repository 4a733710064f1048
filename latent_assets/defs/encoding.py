"""The step that encodes shards, and tells Dagster of each."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import dagster as dg
from pydantic import Field

from latent_assets.defs import metadata
from latent_assets.defs.checks import PSNR
from latent_assets.defs.names import Names
from latent_assets.defs.progress import LoggedProgress
from latent_assets.defs.verdicts import RunChecks
from latent_assets.errors import RunError, abridge, printable
from latent_assets.pipeline import (
    STAGES,
    PreparedRecipe,
    ShardFailure,
    ShardReport,
    UsageTally,
    encode_shards,
    finished_shards,
)

Results = Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]

_MAX_FAILURES_SHOWN = 10


class EncodeConfig(dg.Config):
    rehash: bool = Field(False, description="Hash every file, whatever its size and time stamp.")
    previews: bool = Field(True, description="Draw a few samples, and check their PSNR.")
    shards: list[str] = Field([], description="Shards to do first, besides the run's partitions.")


def encode_and_report(
    context: dg.AssetExecutionContext,
    config: EncodeConfig,
    prepared: PreparedRecipe,
    names: Names,
    assets: Sequence[str],
) -> Results:
    """Dagster records the run's own partitions when the step ends. Others show at once."""
    shards, own = _shards(context, config, prepared), set(context.partition_keys)
    stages = [stage for stage in STAGES if stage in assets]
    observer = LoggedProgress(context, context.resources.observer, prepared.modality.one_sample)
    # Outside the UI, a run without new rows must not import torch.
    is_in_ui = isinstance(context.assets_def.partitions_def, dg.DynamicPartitionsDefinition)

    def draws(report: ShardReport) -> bool:
        is_new = any(column.encoded for column in report.columns)
        return config.previews and bool(report.columns) and (is_new or is_in_ui)

    checks = RunChecks(context, prepared, names, draws)
    held_back: dict[tuple[str, str], metadata.Metadata] = {}
    failures, usage = [], UsageTally()

    def record(asset: str, shard: str, values: metadata.Metadata) -> None:
        event = dg.AssetMaterialization(names.key(asset), partition=shard, metadata=values)
        context.log_event(event)

    try:
        stamps = context.resources.stamps
        results = encode_shards(
            prepared, shards, stages, observer, rehash=config.rehash, stamps=stamps
        )
        with closing(results):
            for left, result in zip(reversed(range(len(shards))), results, strict=True):
                stamps.pop(result.shard, None)
                if isinstance(result, ShardReport) and result.stamp:
                    stamps[result.shard] = result.stamp
                if isinstance(result, ShardFailure):
                    failures.append(f"shard {result.shard} failed: {result.reason}")
                    context.log.error(printable(failures[-1]))
                    checks.inspection.note_failure(result)
                    continue
                if encoded := max(result.encoded(stage) for stage in STAGES):
                    context.log.info(_describe(result, encoded))
                usage.add(result)
                shown = checks.inspection.inspect(result, is_last=not left)
                for asset in assets:
                    values = shown.get(asset, {}) | metadata.of_shard(asset, result)
                    if result.shard in own:
                        held_back[asset, result.shard] = values
                    else:
                        record(asset, result.shard, values)
        if forms := usage.describe():
            context.log.info(printable(forms))
        if time_spent := prepared.timings.describe(prepared.recipe):
            context.log.info(time_spent)
        verdicts = checks.conclude()
        if failures:
            yield from verdicts
            raise RunError(abridge(failures, _MAX_FAILURES_SHOWN, separator="\n"))
    except BaseException:
        # A failed step materializes nothing by itself, yet these shards are committed.
        for (asset, shard), values in held_back.items():
            record(asset, shard, values)
        raise
    for (asset, shard), values in held_back.items():
        context.add_asset_metadata(values, asset_key=names.key(asset), partition_key=shard)
    yield from (dg.MaterializeResult(asset_key=names.key(asset)) for asset in assets)
    yield from verdicts


def check_finished_shards(
    context: dg.AssetExecutionContext, config: EncodeConfig, prepared: PreparedRecipe, names: Names
) -> Results:
    """For a run of checks alone, which encodes nothing."""
    is_partitioned = context.has_partition_key or context.has_partition_key_range
    draws = PSNR.key(names) in context.selected_asset_check_keys
    checks = RunChecks(context, prepared, names, lambda _: draws)
    reports = finished_shards(
        prepared, _shards(context, config, prepared) if is_partitioned else prepared.shards
    )
    if not [checks.inspection.inspect(report, is_last=False) for report in reports]:
        raise RunError("no shard is up to date, so there is nothing to check. Materialize some.")
    yield from checks.conclude()


def _shards(
    context: dg.AssetExecutionContext, config: EncodeConfig, prepared: PreparedRecipe
) -> list[str]:
    if not (context.has_partition_key or context.has_partition_key_range):
        raise RunError("these assets are partitioned. Give a partition or a range of them.")
    if not context.partition_keys:
        first, last = context.partition_key_range
        raise RunError(f"the range {first}...{last} holds no shard. Give the lower one first.")
    shards = list(dict.fromkeys([*config.shards, *context.partition_keys]))
    if unknown := [shard for shard in shards if shard not in prepared.shards]:
        raise RunError(f"the source has no shard {abridge(unknown)}.")
    return shards


def _describe(report: ShardReport, encoded: int) -> str:
    return (
        f"Shard {report.shard}: {len(report.table.keys):,} samples, {encoded:,} encoded, "
        f"{len(report.table.rejects):,} rejected."
    )
