"""`ArchiveFiles` has moved to `archives`."""

from latent_assets.sources.archives import ArchiveFiles

__all__ = ["ArchiveFiles"]
