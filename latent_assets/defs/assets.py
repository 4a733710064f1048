"""The assets and their checks. Their bodies only call the pipeline and report."""

import warnings
from collections.abc import Sequence

import dagster as dg

from latent_assets.defs import metadata
from latent_assets.defs.checks import check_specs
from latent_assets.defs.encoding import (
    EncodeConfig,
    Results,
    check_finished_shards,
    encode_and_report,
)
from latent_assets.defs.failures import explained
from latent_assets.defs.names import Names, shard_assets
from latent_assets.pipeline import STAGE_TABLE, PreparedRecipe, publish
from latent_assets.recipe import Recipe

_DESCRIPTIONS = {
    "source": "The files to encode: folders or archives, on disk or on S3. They are only read.",
    "raw_shards": "Each shard's keys, labels, captions and hashes, and its rejects with reasons.",
    **{str(stage): entry.description for stage, entry in STAGE_TABLE.items()},
    "channel_stats": "Exact per-channel mean and std. Publishes the store once it is complete.",
}
_UPSTREAM = {
    "raw_shards": "source",
    **{str(stage): entry.upstream for stage, entry in STAGE_TABLE.items()},
}


def source_spec(recipe: Recipe, names: Names) -> dg.AssetSpec:
    return dg.AssetSpec(
        names.key("source"),
        description=_DESCRIPTIONS["source"],
        group_name=names.group,
        metadata=metadata.of_recipe(recipe),
    )


def build_assets(
    recipe: Recipe,
    names: Names,
    partitions: dg.PartitionsDefinition[str],
    backfill_policy: dg.BackfillPolicy,
) -> list[dg.AssetsDefinition]:
    chain = shard_assets(recipe)
    # Dagster calls backfill policies a beta, in a warning that users can do nothing about.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        partitioned = _shard_assets(chain, names, partitions, backfill_policy)
        return [partitioned, _statistics_asset(chain[1:], names)]


def _shard_assets(
    chain: Sequence[str],
    names: Names,
    partitions: dg.PartitionsDefinition[str],
    backfill_policy: dg.BackfillPolicy,
) -> dg.AssetsDefinition:
    """One step for all of them, so that they share one reading and decoding of each sample."""
    specs = [
        dg.AssetSpec(
            names.key(name),
            deps=[names.key(_UPSTREAM[name])],
            description=_DESCRIPTIONS[name],
            group_name=names.group,
            kinds={"zarr"},
            skippable=True,
        )
        for name in chain
    ]

    @dg.multi_asset(
        name=names.of("encode"),
        specs=specs,
        check_specs=check_specs(chain, names),
        can_subset=True,
        partitions_def=partitions,
        backfill_policy=backfill_policy,
        required_resource_keys={names.of("job"), "observer", "stamps"},
    )
    def encode(context: dg.AssetExecutionContext, config: EncodeConfig) -> Results:
        selected = [name for name in chain if names.key(name) in context.selected_asset_keys]
        prepared: PreparedRecipe = getattr(context.resources, names.of("job"))
        with explained():
            if selected:
                yield from encode_and_report(context, config, prepared, names, selected)
            else:
                yield from check_finished_shards(context, config, prepared, names)

    return encode


def _statistics_asset(upstream: Sequence[str], names: Names) -> dg.AssetsDefinition:
    @dg.asset(
        key=names.key("channel_stats"),
        deps=list(map(names.key, upstream)),
        description=_DESCRIPTIONS["channel_stats"],
        group_name=names.group,
        kinds={"zarr"},
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys={names.of("job"), "observer", "stamps"},
        check_specs=check_specs(["channel_stats"], names),
    )
    def channel_stats(context: dg.AssetExecutionContext) -> Results:
        prepared: PreparedRecipe = getattr(context.resources, names.of("job"))
        with explained():
            coverage = publish(prepared, context.resources.stamps)
        context.resources.observer.surveyed(coverage)
        check = dg.AssetCheckResult(passed=coverage.complete, description=coverage.describe())
        yield dg.MaterializeResult(
            metadata=metadata.of_coverage(coverage, prepared), check_results=[check]
        )

    return channel_stats
