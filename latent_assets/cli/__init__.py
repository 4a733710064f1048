"""The `latent-assets` command."""

from latent_assets.cli.commands import main

__all__ = ["main"]
