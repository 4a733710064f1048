"""`SourceFile` has moved to `loose`."""

from latent_assets.sources.loose import SourceFile

__all__ = ["SourceFile"]
