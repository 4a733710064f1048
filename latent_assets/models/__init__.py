"""From a batch of pixels to columns. The only package that loads weights.

Importing it, and describing a model, needs no torch; `runner` and the networks do.
"""

from latent_assets.models.contract import Description, Model
from latent_assets.models.registry import FEATURE_MODELS, find_feature_model
from latent_assets.models.vae import KlVae

__all__ = ["FEATURE_MODELS", "Description", "KlVae", "Model", "find_feature_model"]
