"""A small dataset and its recipe, made from bundled photos."""

from latent_assets.demo.folder import DEFAULT_FOLDER, prepare_demo

__all__ = ["DEFAULT_FOLDER", "prepare_demo"]
