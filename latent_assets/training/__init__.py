"""This package turns a store into a trainer's batches. It needs torch, but no Dagster or models."""

from latent_assets.training.dataset import LatentDataset
from latent_assets.training.loader import LatentLoader
from latent_assets.training.sampler import ResumableSampler

__all__ = ["LatentDataset", "LatentLoader", "ResumableSampler"]
