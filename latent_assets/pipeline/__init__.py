"""Plan, encode and publish, as plain functions that know nothing of Dagster."""

from latent_assets.aliases import keep_released_names
from latent_assets.pipeline.backlog import Backlog
from latent_assets.pipeline.columns.contract import Stage
from latent_assets.pipeline.columns.table import STAGE_TABLE, STAGES, stages_of, stages_shown
from latent_assets.pipeline.estimate.forecast import forecast
from latent_assets.pipeline.parts import Part, recognize_other_shares
from latent_assets.pipeline.preparation import (
    list_recipe_source,
    plan_shards,
    prepare_dry_run,
    prepare_planned_run,
    prepare_run,
)
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.publishing import Withheld, publish, published_coverage
from latent_assets.pipeline.rates import describe_rate
from latent_assets.pipeline.reports import Coverage, Observer, ShardFailure, ShardReport
from latent_assets.pipeline.running import encode_shards
from latent_assets.pipeline.shard_state import assess_all, finished_shards
from latent_assets.pipeline.status import store_status
from latent_assets.pipeline.stored_source import stored_crops
from latent_assets.pipeline.usage import UsageTally

__all__ = [
    "STAGES",
    "STAGE_TABLE",
    "Backlog",
    "Coverage",
    "Observer",
    "Part",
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
