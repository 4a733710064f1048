"""`summarize` has moved to `storing`."""

from latent_assets.models.storing import summarize as summarize
