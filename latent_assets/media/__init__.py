"""From a file's bytes to the pixels that the models see."""

from latent_assets.media.crops import CROPS
from latent_assets.media.decoding import decode_image, decoders_in_use

__all__ = ["CROPS", "decode_image", "decoders_in_use"]
