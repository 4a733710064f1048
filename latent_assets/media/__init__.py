"""This package turns a sample's bytes into the arrays that the models see."""

from latent_assets.aliases import keep_released_names
from latent_assets.media.audio.modality import AudioLoader
from latent_assets.media.contract import INPUT, Arrays, CropBox, Loader, Modality, View
from latent_assets.media.images.buckets import Buckets
from latent_assets.media.images.decoding import decode_image, decoders_in_use
from latent_assets.media.images.modality import ImageLoader
from latent_assets.media.imported.files import FROZEN
from latent_assets.media.imported.modality import (
    MANIFEST,
    CacheLoader,
    PairLoader,
    as_reusing_repa,
    cached_image_size,
)
from latent_assets.media.table import modality_of

__all__ = [
    "FROZEN",
    "INPUT",
    "MANIFEST",
    "Arrays",
    "AudioLoader",
    "Buckets",
    "CacheLoader",
    "CropBox",
    "ImageLoader",
    "Loader",
    "Modality",
    "PairLoader",
    "View",
    "as_reusing_repa",
    "cached_image_size",
    "decode_image",
    "decoders_in_use",
    "modality_of",
]
keep_released_names(__name__)
