"""`arithmetic` has moved to `device`."""

from latent_assets.models.device import arithmetic as arithmetic
