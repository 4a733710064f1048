"""This package plans, encodes and publishes, in plain functions that know nothing of Dagster."""

from latent_assets.aliases import keep_released_names
from latent_assets.pipeline.columns.contract import Stage
from latent_assets.pipeline.columns.table import STAGE_TABLE, STAGES, stages_of, stages_shown
from latent_assets.pipeline.estimate.forecast import forecast
from latent_assets.pipeline.parts import Part, recognize_other_shares
from latent_assets.pipeline.pending_work import PendingWork, prepare_pending_work
from latent_assets.pipeline.preparation import (
    list_recipe_source,
    plan_shards,
    prepare_dry_run,
    prepare_planned_run,
    prepare_run,
)
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.publishing import publish, published_coverage
from latent_assets.pipeline.reports import Coverage, Observer, ShardFailure, ShardReport, Withheld
from latent_assets.pipeline.running import encode_shards
from latent_assets.pipeline.shard_state import assess_all, finished_shards
from latent_assets.pipeline.status import store_status
from latent_assets.pipeline.stored_source import stored_crops
from latent_assets.pipeline.tallies import UsageTally
from latent_assets.pipeline.timings import describe_rate

__all__ = [
    "STAGES",
    "STAGE_TABLE",
    "Coverage",
    "Observer",
    "Part",
    "PendingWork",
    "PreparedRecipe",
    "ShardFailure",
    "ShardReport",
    "Stage",
    "UsageTally",
    "Withheld",
    "assess_all",
    "describe_rate",
    "encode_shards",
    "finished_shards",
    "forecast",
    "list_recipe_source",
    "plan_shards",
    "prepare_dry_run",
    "prepare_pending_work",
    "prepare_planned_run",
    "prepare_run",
    "publish",
    "published_coverage",
    "recognize_other_shares",
    "stages_of",
    "stages_shown",
    "store_status",
    "stored_crops",
]
keep_released_names(__name__)
