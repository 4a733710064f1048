"""A dataset whose channels each have their own shift and scale. It needs no model and no Zarr."""

import numpy as np

from latent_assets import LatentDataset
from latent_assets_tests.store.building import column, publish_rows, random_rows

MEAN = np.array([0.5, -1.0, 2.0, 0.25])
STD = np.array([1.5, 0.5, 4.0, 2.0])
SCALING_FACTOR = 0.75
MOMENTS = random_rows(6, 8, 4, 4, dtype="float32")


def scaled_dataset(folder):
    conventions = {
        "scaling_factor": SCALING_FACTOR,
        "latents_mean": MEAN.tolist(),
        "latents_std": STD.tolist(),
    }
    moments = column("float32", ("channel", "height", "width"))
    publish_rows(
        folder / "store", moments.model_copy(update={"conventions": conventions}), [MOMENTS]
    )
    return LatentDataset(folder / "store", latents="moments")


def normalized(latents):
    """This is the formula of diffusers' pipelines."""
    return (latents - MEAN[:, None, None]) * SCALING_FACTOR / STD[:, None, None]
