"""This package reads and writes remote storage for sources and stores: S3 and the Hugging Face Hub.

Their client libraries are imported only when a URL first needs them.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.remote.concurrency import concurrently
from latent_assets.remote.table import storage_of
from latent_assets.remote.telemetry import turn_off_telemetry
from latent_assets.remote.urls import PathOrUrl, as_path_or_url, is_url

__all__ = [
    "PathOrUrl",
    "as_path_or_url",
    "concurrently",
    "is_url",
    "storage_of",
    "turn_off_telemetry",
]
keep_released_names(__name__)
