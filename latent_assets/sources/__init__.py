"""From locations to keys, labels and bytes."""

from latent_assets.sources.classes import Classes
from latent_assets.sources.contract import Sample, ShardSource
from latent_assets.sources.kinds import KINDS, LOOSE
from latent_assets.sources.listing import Listing, list_source
from latent_assets.sources.stamps import Stamp

__all__ = [
    "KINDS",
    "LOOSE",
    "Classes",
    "Listing",
    "Sample",
    "ShardSource",
    "Stamp",
    "list_source",
]
