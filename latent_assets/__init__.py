"""This library caches VAE moments and encoder features in a Zarr store, and reads them to train.

`__init__.pyi` lists the public names, which docs/library.md describes.

Example:
    >>> import latent_assets as la
    >>> la.run(preset="repa-256", source="imagenet/train", store="train.zarr")
    >>> loader = la.LatentLoader(la.LatentDataset("train.zarr"), batch_size=64)
"""

from lazy_loader import attach_stub as _attach_stub

# Each name is imported on its first use, since torch alone takes seconds to import.
__getattr__, __dir__, __all__ = _attach_stub(__name__, __file__)
