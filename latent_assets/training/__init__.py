"""A store as training data."""

from latent_assets.training.dataset import LatentDataset

__all__ = ["LatentDataset"]
