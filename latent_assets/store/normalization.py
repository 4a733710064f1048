"""The ways to scale latents for training, each as `(z - shift) * scale` per channel."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latent_assets.errors import StoreError
from latent_assets.store.reader import Store

Normalize = Literal["model", "channel", "none"]


class Affine(NamedTuple):
    """Each is one number, or one for each channel."""

    shift: ArrayLike
    scale: ArrayLike
    fold: int = 1
    """The side of the patches that first become channels, as `pixel_unshuffle` makes them."""

    def apply(self, latents: NDArray[np.float32]) -> NDArray[np.float32]:
        """`latents` is one sample, channels first."""
        if self.fold > 1:
            _, height, width = (side // self.fold for side in latents.shape)
            patches = latents.reshape(-1, height, self.fold, width, self.fold)
            latents = patches.transpose(0, 2, 4, 1, 3).reshape(-1, height, width)
        shape = -1, *[1] * (latents.ndim - 1)
        shift, scale = (np.asarray(part, np.float32).reshape(shape) for part in self[:2])
        return (latents - shift) * scale


def _as_the_model_says(store: Store) -> Affine:
    config = store.column("moments").conventions
    if config["scaling_factor"] is None:
        raise StoreError(
            f"the scale of {config['model']} is not known. Set vae.scaling_factor, and "
            "vae.shift_factor if it has one, as SD3 and FLUX do. Then run the recipe again, which "
            "encodes nothing."
        )
    if config["latents_mean"] is not None and config["latents_std"] is not None:
        scale = config["scaling_factor"] / np.array(config["latents_std"])
        return Affine(config["latents_mean"], scale, config.get("fold", 1))
    return Affine(config["shift_factor"] or 0.0, config["scaling_factor"])


def _to_unit_channels(store: Store) -> Affine:
    stats = store.stats("latents")
    return Affine(stats.mean, 1 / stats.std)


NORMALIZATIONS: dict[Normalize, Callable[[Store], Affine]] = {
    "model": _as_the_model_says,
    "channel": _to_unit_channels,
    "none": lambda _: Affine(0.0, 1.0),
}
