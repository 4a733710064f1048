"""This package holds the library's functions, which the command line calls too.

Users reach them at the top level, as `latent_assets.run` and so on.
"""

from latent_assets.api.progress import Progress
from latent_assets.api.recipe_functions import import_cache, plan, run
from latent_assets.api.reports import (
    GcReport,
    PlanReport,
    PreviewReport,
    RunReport,
    StatusReport,
    VerifyReport,
)
from latent_assets.api.store_functions import export, gc, preview, status, verify
from latent_assets.formats import ExportReport

__all__ = [
    "ExportReport",
    "GcReport",
    "PlanReport",
    "PreviewReport",
    "Progress",
    "RunReport",
    "StatusReport",
    "VerifyReport",
    "export",
    "gc",
    "import_cache",
    "plan",
    "preview",
    "run",
    "status",
    "verify",
]
