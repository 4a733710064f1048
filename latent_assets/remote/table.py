"""This module lists the kinds of remote storage. A new kind is a `Storage` and an entry here."""

from latent_assets.remote import hub, s3
from latent_assets.remote.contract import Storage
from latent_assets.remote.urls import HUB, S3

_STORAGES: dict[str, Storage] = {S3: s3, HUB: hub}


def storage_of(url: str) -> Storage:
    """Return the storage that serves a URL which `checked_url` has accepted."""
    return next(storage for start, storage in _STORAGES.items() if url.startswith(start))
