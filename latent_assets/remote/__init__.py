"""Object storage, for sources and stores alike. boto3 is imported when a URL first needs it."""

from latent_assets.remote.concurrency import concurrently
from latent_assets.remote.urls import Address, address_of, is_url

__all__ = ["Address", "address_of", "concurrently", "is_url"]
