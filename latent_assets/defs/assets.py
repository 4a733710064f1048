"""This module declares a recipe's assets, from `source` to `channel_stats`.

One op encodes all the assets that are partitioned by shard, so that they share one reading and
decoding of each sample. A second op publishes the store, and needs no GPU.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import dagster as dg

from latent_assets.defs import metadata
from latent_assets.defs.checks import check_specs
from latent_assets.defs.encoding import EncodeConfig, EncodeStep, Results
from latent_assets.defs.names import STORE_TAG, Names, shard_assets, store_id
from latent_assets.defs.resources import RunState, explained
from latent_assets.hashing import digest_json
from latent_assets.pipeline import STAGE_TABLE, publish, stages_of
from latent_assets.recipe import Recipe


def build_assets(
    recipe: Recipe,
    names: Names,
    partitions: dg.PartitionsDefinition[str],
    backfill_policy: dg.BackfillPolicy,
    pool: str | None = None,
    op_tags: Mapping[str, Any] | None = None,
) -> list[dg.AssetsDefinition | dg.AssetSpec]:
    """Return the assets. `pool` and `op_tags` go to the op that encodes."""
    source = dg.AssetSpec(
        names.key("source"),
        description="The folders or archives to encode, local or remote. They are only read.",
        group_name=names.group,
        metadata=metadata.of_recipe(recipe),
        tags={STORE_TAG: store_id(recipe)},
    )

    def spec(asset: str, upstream: str, description: str) -> dg.AssetSpec:
        return dg.AssetSpec(
            names.key(asset),
            deps=[names.key(upstream)],
            description=description,
            group_name=names.group,
            kinds={"zarr"},
            skippable=True,
        )

    about = "Each shard's keys, labels, captions and hashes, and its rejects with reasons."
    specs = [spec("raw_shards", "source", about)]
    for stage in stages_of(recipe):
        specs.append(spec(stage, STAGE_TABLE[stage].upstream, STAGE_TABLE[stage].description))

    # Dagster calls backfill policies a beta, in a warning that users can do nothing about.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):

        @dg.multi_asset(
            name=names.of("encode"),
            specs=specs,
            check_specs=check_specs(shard_assets(recipe), names),
            can_subset=True,
            partitions_def=partitions,
            backfill_policy=backfill_policy,
            required_resource_keys={names.resource},
            pool=pool,
            op_tags=op_tags,
        )
        def encode(context: dg.AssetExecutionContext, config: EncodeConfig) -> Results:
            step = EncodeStep(context, config, getattr(context.resources, names.resource), names)
            with explained():
                yield from step.encode() if step.assets else step.check_finished_shards()

        @dg.asset(
            key=names.key("channel_stats"),
            deps=list(map(names.key, stages_of(recipe))),
            description="Exact per-channel mean and std. Publishes the store once it is complete.",
            group_name=names.group,
            kinds={"zarr"},
            check_specs=check_specs(["channel_stats"], names),
            backfill_policy=dg.BackfillPolicy.single_run(),
            required_resource_keys={names.resource},
            # The histories of our own instances have no code version, and would all turn stale.
            code_version=digest_json(recipe.recorded())[:16] if names.is_guest else None,
        )
        def channel_stats(context: dg.AssetExecutionContext) -> Results:
            yield _publish(getattr(context.resources, names.resource))

    return [source, encode, channel_stats]


def _publish(state: RunState) -> dg.MaterializeResult[Any]:
    with explained():
        state.coverage = coverage = publish(state.prepared, state.stamps)
        values, version = metadata.of_store(coverage, state.prepared)
    state.observer.surveyed(coverage)
    check = dg.AssetCheckResult(passed=coverage.complete, description=coverage.describe())
    return dg.MaterializeResult(
        metadata=values, data_version=dg.DataVersion(version), check_results=[check]
    )
