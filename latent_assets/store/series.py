"""`Series` is defined in `ledger.py`."""

from latent_assets.store.ledger import Series

__all__ = ["Series"]
