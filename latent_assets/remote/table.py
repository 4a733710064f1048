"""The kinds of remote storage, by how their URLs begin."""

from latent_assets.remote import hub, s3
from latent_assets.remote.contract import Storage
from latent_assets.remote.urls import HUB, S3

_STORAGES: dict[str, Storage] = {S3: s3, HUB: hub}


def storage_of(url: str) -> Storage:
    return next(storage for start, storage in _STORAGES.items() if url.startswith(start))
