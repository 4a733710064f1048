"""Fit the tokenizer's codebook by k-means to the images in photos/, and save it as codebook.pt.

If there is no such folder, it is made from the photos that come with latent-assets.
"""

import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

ENTRIES, SIDE, ROUNDS = 512, 4, 10

here = Path(__file__).parent
if not (here / "photos").exists():
    shutil.copytree(str(files("latent_assets") / "demo" / "photos"), here / "photos")

paths = sorted((here / "photos").rglob("*.jpg"))[:64]
images = np.stack([Image.open(path).convert("RGB").resize((128, 128)) for path in paths])
pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
patches = functional.pixel_unshuffle(pixels, SIDE).permute(0, 2, 3, 1).flatten(end_dim=2)

torch.manual_seed(0)
codebook = patches[torch.randperm(len(patches))[:ENTRIES]]
for _ in range(ROUNDS):
    nearest = torch.cdist(patches, codebook).argmin(1, keepdim=True).expand_as(patches)
    codebook = codebook.scatter_reduce(0, nearest, patches, "mean", include_self=False)
torch.save(codebook.view(ENTRIES, 3, SIDE, SIDE), here / "codebook.pt")
