"""This package holds the library's functions, such as `latent_assets.run`, and their reports."""
