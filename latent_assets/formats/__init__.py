"""This package exports a store for other tools' trainers, and imports those tools' caches."""

from latent_assets.formats.contract import ExportOptions
from latent_assets.formats.destinations import require_outside
from latent_assets.formats.exporting import ExportReport, export_store
from latent_assets.formats.importing import open_import
from latent_assets.formats.table import FORMATS

__all__ = [
    "FORMATS",
    "ExportOptions",
    "ExportReport",
    "export_store",
    "open_import",
    "require_outside",
]
