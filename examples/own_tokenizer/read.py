"""Read the stored codes in batches, as a trainer of an autoregressive model would."""

from pathlib import Path

import latent_assets as la

dataset = la.LatentDataset(Path(__file__).parent / "codes.zarr")
batch = next(iter(la.LatentLoader(dataset, batch_size=4)))
tokens = batch["latents"].flatten(1)  # Each image is a sequence of 32 * 32 codes.
print(tokens.dtype, tuple(tokens.shape))
