"""The four assets. Their bodies only call the pipeline and report."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import Any

import dagster as dg
from pydantic import Field

from latent_assets.defs import metadata
from latent_assets.errors import LatentAssetsError, RunError, abridge
from latent_assets.pipeline import (
    STAGES,
    Job,
    Observer,
    ShardFailure,
    ShardReport,
    encode_shards,
    publish,
)
from latent_assets.recipe import Recipe

_Results = Iterator[dg.MaterializeResult[Any]]

_GROUP = "latent_assets"
_RESOURCES = {"job", "observer"}
_DESCRIPTIONS = {
    "raw_shards": "Each shard's keys, labels and content hashes, and its rejects with reasons.",
    "vae_moments": "The VAE's posterior for each sample: mean, then log-variance, unscaled.",
    "encoder_features": "Each vision encoder's patch tokens, row for row with the moments.",
}

_MAX_FAILURES_SHOWN = 10


class EncodeConfig(dg.Config):
    rehash: bool = Field(False, description="Hash every file, whatever its size and time stamp.")


def build_assets(
    recipe: Recipe, shards: Sequence[str], backfill_policy: dg.BackfillPolicy
) -> list[dg.AssetsDefinition]:
    chain = [name for name in _DESCRIPTIONS if recipe.features or name != "encoder_features"]
    # Dagster calls backfill policies a beta, in a warning that users can do nothing about.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return [_shard_assets(chain, shards, backfill_policy), _statistics_asset(chain[1:])]


def _shard_assets(
    chain: Sequence[str], shards: Sequence[str], backfill_policy: dg.BackfillPolicy
) -> dg.AssetsDefinition:
    """One step for all of them, so that they share one reading and decoding of each sample."""
    specs = [
        dg.AssetSpec(
            name,
            deps=[upstream] if upstream else [],
            description=_DESCRIPTIONS[name],
            group_name=_GROUP,
            kinds={"zarr"},
            skippable=True,
        )
        for upstream, name in pairwise(["", *chain])
    ]

    @dg.multi_asset(
        specs=specs,
        can_subset=True,
        partitions_def=dg.StaticPartitionsDefinition(shards),
        backfill_policy=backfill_policy,
        required_resource_keys=_RESOURCES,
    )
    def encode(context: dg.AssetExecutionContext, config: EncodeConfig) -> _Results:
        selected = [name for name in chain if dg.AssetKey(name) in context.selected_asset_keys]
        with explained():
            _encode_and_report(context, selected, config.rehash)
        for name in selected:
            yield dg.MaterializeResult(asset_key=name)

    return encode


def _statistics_asset(upstream: Sequence[str]) -> dg.AssetsDefinition:
    @dg.asset(
        deps=upstream,
        description="Exact per-channel mean and std. Publishes the store once it is complete.",
        group_name=_GROUP,
        kinds={"zarr"},
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys=_RESOURCES,
        check_specs=[
            dg.AssetCheckSpec(
                "store_complete",
                asset="channel_stats",
                description="Every shard of the source is in the store, in every column.",
            )
        ],
    )
    def channel_stats(context: dg.AssetExecutionContext) -> _Results:
        with explained():
            coverage = publish(context.resources.job)
        context.resources.observer.surveyed(coverage)
        check = dg.AssetCheckResult(passed=coverage.complete, description=coverage.describe())
        yield dg.MaterializeResult(metadata=metadata.of_coverage(coverage), check_results=[check])

    return channel_stats


@contextmanager
def explained() -> Iterator[None]:
    """Show an error that the user can mend as the failure's description."""
    try:
        yield
    except LatentAssetsError as error:
        raise dg.Failure(str(error), allow_retries=False) from error


def _encode_and_report(
    context: dg.AssetExecutionContext, assets: Sequence[str], rehash: bool
) -> None:
    job: Job = context.resources.job
    observer: Observer = context.resources.observer
    stages = [stage for stage in STAGES if stage in assets]
    finished: dict[tuple[str, str], metadata.Metadata] = {}
    failures = []
    try:
        results = encode_shards(job, _shards(context, job), stages, observer, rehash=rehash)
        with closing(results):
            for result in results:
                if isinstance(result, ShardFailure):
                    failures.append(f"shard {result.shard} failed: {result.reason}")
                    context.log.error(failures[-1])
                    continue
                if encoded := max(result.encoded(stage) for stage in STAGES):
                    context.log.info(_describe(result, encoded))
                for asset in assets:
                    finished[asset, result.shard] = metadata.of_shard(asset, result)
        if time_spent := job.timings.describe(job.recipe):
            context.log.info(time_spent)
        if failures:
            raise RunError(abridge(failures, _MAX_FAILURES_SHOWN, separator="\n"))
    except BaseException:
        # A failed step materializes nothing by itself, yet these shards are committed.
        for (asset, shard), values in finished.items():
            context.log_event(dg.AssetMaterialization(asset, partition=shard, metadata=values))
        raise
    for (asset, shard), values in finished.items():
        context.add_asset_metadata(values, asset_key=asset, partition_key=shard)


def _shards(context: dg.AssetExecutionContext, job: Job) -> Sequence[str]:
    if not (context.has_partition_key or context.has_partition_key_range):
        raise RunError("these assets are partitioned. Give a partition or a range of them.")
    shards: Sequence[str] = context.partition_keys
    if not shards:
        first, last = context.partition_key_range
        raise RunError(f"the range {first}...{last} holds no shard. Give the lower one first.")
    if unknown := [shard for shard in shards if shard not in job.shards]:
        raise RunError(f"the source has no shard {abridge(unknown)}. Reload the definitions.")
    return shards


def _describe(report: ShardReport, encoded: int) -> str:
    return (
        f"Shard {report.shard}: {len(report.table.keys):,} samples, {encoded:,} encoded, "
        f"{len(report.table.rejects):,} rejected."
    )
