"""Pictures of what a store holds: inputs, reconstructions, feature maps and statistics."""

from latent_assets.aliases import keep_released_names
from latent_assets.previews.charts import Scaling, histogram, statistics_chart, suggested_scaling
from latent_assets.previews.examples import Example, PreviewBuilder, early_rows, median_psnr
from latent_assets.previews.sheets import contact_sheet
from latent_assets.previews.stores import preview_store

__all__ = [
    "Example",
    "PreviewBuilder",
    "Scaling",
    "contact_sheet",
    "early_rows",
    "histogram",
    "median_psnr",
    "preview_store",
    "statistics_chart",
    "suggested_scaling",
]
keep_released_names(__name__)
