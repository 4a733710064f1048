"""This package draws what a store holds: inputs, reconstructions, features and statistics."""

from latent_assets.aliases import keep_released_names
from latent_assets.previews.charts import bucket_chart, histogram, statistics_chart
from latent_assets.previews.drawing import contact_sheet
from latent_assets.previews.examples import Example, PreviewBuilder, median_psnr
from latent_assets.previews.overview import Scaling, preview_store, suggested_scaling
from latent_assets.previews.rows import early_rows

__all__ = [
    "Example",
    "PreviewBuilder",
    "Scaling",
    "bucket_chart",
    "contact_sheet",
    "early_rows",
    "histogram",
    "median_psnr",
    "preview_store",
    "statistics_chart",
    "suggested_scaling",
]
keep_released_names(__name__)
