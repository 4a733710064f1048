"""A torch dataset that draws a fresh posterior sample for every epoch."""

import os
from typing import Any

import torch
from torch.utils.data import Dataset

from latent_assets.errors import suggest
from latent_assets.posterior import draw, random_for
from latent_assets.store import NORMALIZATIONS, Normalize, open_store


class LatentDataset(Dataset[dict[str, Any]]):
    """The published snapshot of a store, one item for each sample.

    An item holds `latents` (float32, (C, H, W) or (C, T)), `label`, `key`, `flipped`, and
    `features`: a tensor in the stored type for each encoder. The noise and the orientation depend
    only on the seed, the epoch and the key.
    """

    def __init__(
        self, store: str | os.PathLike[str], normalize: Normalize = "model", seed: int = 0
    ) -> None:
        if normalize not in NORMALIZATIONS:
            raise ValueError(
                f"normalize is {normalize!r}. {suggest(str(normalize), NORMALIZATIONS)}"
            )
        self.store = open_store(store)
        self.seed = int(seed)
        # Read here once, and not in each worker.
        self._keys, self._labels = self.store.keys, self.store.labels
        self._normalization = NORMALIZATIONS[normalize](self.store)
        self._has_mirrors = "moments_flip" in self.store.columns
        self._feature_names = self.store.feature_names
        # Shared, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch's iteration, or every epoch draws the same noise."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(index)
        key = self._keys[row]
        random = random_for(self.seed, int(self._epoch), key)
        flipped = random.random() < 0.5 and self._has_mirrors
        suffix = "_flip" if flipped else ""

        latents = draw(self.store.read(f"moments{suffix}", [row])[0], random)
        return {
            "latents": torch.from_numpy(self._normalization.apply(latents)),
            "label": int(self._labels[row]),
            "key": key,
            "flipped": flipped,
            "features": {
                name: torch.from_numpy(self.store.read(f"features{suffix}/{name}", [row])[0])
                for name in self._feature_names
            },
        }
