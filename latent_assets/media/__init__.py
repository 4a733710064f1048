"""From a file's bytes to what the models see."""

from latent_assets.aliases import keep_released_names
from latent_assets.media.buckets import Buckets, CropBox
from latent_assets.media.crops import CROPS
from latent_assets.media.decoding import decode_image, decoders_in_use
from latent_assets.media.loaders import (
    INPUT,
    Arrays,
    AudioLoader,
    BucketLoader,
    CacheLoader,
    ImageLoader,
    Loader,
    PairLoader,
)

__all__ = [
    "CROPS",
    "INPUT",
    "Arrays",
    "AudioLoader",
    "BucketLoader",
    "Buckets",
    "CacheLoader",
    "CropBox",
    "ImageLoader",
    "Loader",
    "PairLoader",
    "decode_image",
    "decoders_in_use",
]
keep_released_names(__name__)
