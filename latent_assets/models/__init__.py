"""From a batch of pixels or sound to columns. The only package that loads weights.

Importing it, and describing a model, needs no torch; `runner` and the networks do.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.models.contract import (
    Description,
    EncodedBatch,
    FormUsed,
    Model,
    Usage,
    Workload,
)
from latent_assets.models.encoders.registry import FEATURE_MODELS, find_feature_model
from latent_assets.models.text.encoder import TextEncoder
from latent_assets.models.vaes.kl import KlVae
from latent_assets.models.vaes.registry import declared_vae, find_vae
from latent_assets.models.vaes.scaling import moments_shape

__all__ = [
    "FEATURE_MODELS",
    "Description",
    "EncodedBatch",
    "FormUsed",
    "KlVae",
    "Model",
    "TextEncoder",
    "Usage",
    "Workload",
    "declared_vae",
    "find_feature_model",
    "find_vae",
    "moments_shape",
]
keep_released_names(__name__)
