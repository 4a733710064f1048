"""This package encodes new samples as a store would, and decodes a trainer's latents."""

from latent_assets.codec.coding import Codec
from latent_assets.codec.samples import Sample

__all__ = ["Codec", "Sample"]
