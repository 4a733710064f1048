"""The KL networks have moved to `networks`."""

import latent_assets.models.vaes.networks  # noqa: F401
