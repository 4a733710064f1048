"""Pictures of what a store holds: inputs, reconstructions, feature maps and statistics."""

from latent_assets.previews.charts import Scaling, histogram, statistics_chart, suggested_scaling
from latent_assets.previews.examples import Examiner, Example, early_rows, median_psnr
from latent_assets.previews.sheets import contact_sheet
from latent_assets.previews.stores import preview_store

__all__ = [
    "Examiner",
    "Example",
    "Scaling",
    "contact_sheet",
    "early_rows",
    "histogram",
    "median_psnr",
    "preview_store",
    "statistics_chart",
    "suggested_scaling",
]
