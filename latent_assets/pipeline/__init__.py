"""Plan, encode and publish, as plain functions that know nothing of Dagster."""

from latent_assets.pipeline.caches import MANIFEST, cached_image_size
from latent_assets.pipeline.columns import STAGES, Stage
from latent_assets.pipeline.encoding import encode_shards, outstanding_shards
from latent_assets.pipeline.forecast import forecast
from latent_assets.pipeline.intake import list_recipe_source
from latent_assets.pipeline.job import Job, open_job, preview_job
from latent_assets.pipeline.planning import plan_shards
from latent_assets.pipeline.publishing import publish
from latent_assets.pipeline.recropping import stored_crops
from latent_assets.pipeline.reports import Coverage, Observer, ShardFailure, ShardReport
from latent_assets.pipeline.status import store_status

__all__ = [
    "MANIFEST",
    "STAGES",
    "Coverage",
    "Job",
    "Observer",
    "ShardFailure",
    "ShardReport",
    "Stage",
    "cached_image_size",
    "encode_shards",
    "forecast",
    "list_recipe_source",
    "open_job",
    "outstanding_shards",
    "plan_shards",
    "preview_job",
    "publish",
    "store_status",
    "stored_crops",
]
