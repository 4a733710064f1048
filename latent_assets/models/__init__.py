"""This package turns batches of pixels, sound or text into columns, by running the models.

A model is first described from its files, which needs no torch, and is loaded only when a shard
needs it. `vaes`, `encoders`, `text` and `factories` hold the models, and `runner` runs any of them.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.models.contract import (
    Description,
    EncodedBatch,
    FormUsed,
    Model,
    Usage,
    Workload,
    moments_shape,
)
from latent_assets.models.encoders.registry import (
    FEATURE_MODELS,
    find_feature_model,
    find_feature_models,
)
from latent_assets.models.text.encoder import TextEncoder
from latent_assets.models.vaes.families import KlVae
from latent_assets.models.vaes.registry import declared_vae, find_vae, find_video_vae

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
    "find_feature_models",
    "find_vae",
    "find_video_vae",
    "moments_shape",
]
keep_released_names(__name__)
