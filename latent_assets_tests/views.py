"""These helpers compare two stores by all that a reader sees of them."""

import numpy as np

from latent_assets import StoreError, open_store
from latent_assets_tests import reference


def view(path):
    """Return what a reader sees of the store, or None if nothing is published."""
    try:
        store = open_store(path)
    except StoreError as error:
        if "no store at" in str(error) or "no published snapshot" in str(error):
            return None
        raise
    order = np.argsort(store.keys)
    stats = store.stats("latents")
    return {
        "labels": dict(zip(store.keys, store.labels.tolist(), strict=True)),
        "captions": dict(zip(store.keys, store.captions, strict=True)),
        "rows": len(store),
        "classes": store.classes,
        "rejects": store.rejects,
        "columns": {name: store.read(name, order) for name in store.columns},
        "statistics": np.stack([stats.mean, stats.std]),
    }


def same(found, expected):
    """Tell whether two views are equal. Values may differ as they do between batch sizes."""
    if found is None or expected is None:
        return found is expected

    def outline(seen):
        shapes = {name: (rows.shape, rows.dtype) for name, rows in seen["columns"].items()}
        return seen | {"columns": shapes, "statistics": None}

    return (
        outline(found) == outline(expected)
        and all(
            reference.worst_error(rows, expected["columns"][name]) < 1e-4
            for name, rows in found["columns"].items()
        )
        and reference.worst_error(found["statistics"], expected["statistics"]) < 1e-5
    )
