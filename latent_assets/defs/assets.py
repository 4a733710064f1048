"""This module declares a recipe's assets, from `source` to `channel_stats`, and their resource.

One op encodes all the assets that are partitioned by shard, so that they share one reading and
decoding of each sample. A second op publishes the store, and needs no GPU.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import dagster as dg
from pydantic import Field

from latent_assets.defs import steps
from latent_assets.defs.checks import check_specs
from latent_assets.defs.history import heartbeat
from latent_assets.defs.names import STORE_TAG, Names, shard_assets, store_id
from latent_assets.errors import abridge, printable
from latent_assets.hashing import digest_json
from latent_assets.pipeline import STAGE_TABLE, prepare_planned_run, prepare_run, stages_of
from latent_assets.recipe import Recipe


def build_assets(
    recipe: Recipe,
    names: Names,
    partitions: dg.PartitionsDefinition[str],
    backfill_policy: dg.BackfillPolicy,
    pool: str | None = None,
    op_tags: Mapping[str, Any] | None = None,
    state: steps.RunState | None = None,
) -> dg.Definitions:
    """Return the assets and their resource. `pool` and `op_tags` go to the op that encodes.

    The resource gives the steps `state`, or else prepares the recipe anew for each run.
    """
    places = {"source": abridge(recipe.source), "split": recipe.split, "store": recipe.store}
    source = dg.AssetSpec(
        names.key("source"),
        description="These folders or archives, local or remote, are encoded and never changed.",
        group_name=names.group,
        metadata={name: printable(place) for name, place in places.items() if place},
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

    about = "This asset holds each shard's keys, labels, captions, hashes and rejects."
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
        def encode(context: dg.AssetExecutionContext, config: steps.EncodeConfig) -> steps.Results:
            run_state = getattr(context.resources, names.resource)
            step = steps.EncodeStep(context, config, run_state, names)
            with steps.explained():
                yield from step.encode() if step.assets else step.check_finished_shards()

        @dg.asset(
            key=names.key("channel_stats"),
            deps=list(map(names.key, stages_of(recipe))),
            description="This asset publishes a complete store, with each channel's mean and std.",
            group_name=names.group,
            kinds={"zarr"},
            check_specs=check_specs(["channel_stats"], names),
            backfill_policy=dg.BackfillPolicy.single_run(),
            required_resource_keys={names.resource},
            # Our own instances recorded no code version, so adding one would mark the asset stale.
            code_version=digest_json(recipe.recorded())[:16] if names.is_guest else None,
        )
        def channel_stats(context: dg.AssetExecutionContext) -> steps.Results:
            yield steps.publish_step(getattr(context.resources, names.resource))

    # A team's project has its own run monitoring, so its runs get no heartbeat tag from us.
    has_heartbeat = state is not None or not names.is_guest

    # Dagster rebuilds a resource from its config for each run, so the recipe goes in by closure.
    class RecipeResource(dg.ConfigurableResource[steps.RunState]):
        """This resource joins the recipe to its source, its models and its store."""

        plans_new_files: bool = Field(default=True, description="Give new files a shard first.")

        @contextmanager
        def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[steps.RunState]:
            prepare = prepare_run if self.plans_new_files else prepare_planned_run
            with heartbeat(context) if has_heartbeat else nullcontext():
                with steps.explained():
                    ready = state or steps.RunState(prepare(recipe))
                yield ready

    resources = {names.resource: RecipeResource()}
    return dg.Definitions([source, encode, channel_stats], resources=resources)
