"""These names have moved to `file_types` and `paths`, and the package exports them."""

from latent_assets.sources import AUDIO, IMAGES, MAX_FOLDER_DEPTH, NPY_FILES, NPZ_FILES, FileTypes

__all__ = ["AUDIO", "IMAGES", "MAX_FOLDER_DEPTH", "NPY_FILES", "NPZ_FILES", "FileTypes"]
