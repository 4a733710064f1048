"""This package reads and writes remote storage for sources and stores: S3 and the Hugging Face Hub.

Their client libraries are imported only when a URL first needs them. A new kind of storage is a
`contract.Storage` and an entry in `_STORAGES`.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.remote import hub, s3
from latent_assets.remote.concurrency import concurrently
from latent_assets.remote.contract import Storage
from latent_assets.remote.telemetry import turn_off_telemetry
from latent_assets.remote.urls import HUB, S3, PathOrUrl, as_path_or_url, is_url

_STORAGES: dict[str, Storage] = {S3: s3, HUB: hub}


def storage_of(url: str) -> Storage:
    """Return the storage that serves a URL which `checked_url` has accepted."""
    return next(storage for start, storage in _STORAGES.items() if url.startswith(start))


__all__ = [
    "PathOrUrl",
    "as_path_or_url",
    "concurrently",
    "is_url",
    "storage_of",
    "turn_off_telemetry",
]
keep_released_names(__name__)
