"""This module turns a batch's crops, loss masks and first frames into what trainers take."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from latent_assets.conventions import Conventions
from latent_assets.training import shared_memory
from latent_assets.training.latents import LatentTransform

_WHITE = 255


def crop_conditioning(
    crops: NDArray[np.int64], flipped: NDArray[np.bool_]
) -> dict[str, NDArray[np.int64]]:
    """Return the three fields of shape (N, 2) that tell SDXL how each image was cropped."""
    top, left, right = crops[:, 4:].T
    return {
        "original_size": crops[:, :2].copy(),
        "crop_top_left": np.stack([top, np.where(flipped, right, left)], axis=1),
        "target_size": crops[:, 2:4].copy(),
    }


def loss_weights(
    masks: NDArray[np.uint8], flipped: NDArray[np.bool_], size: tuple[int, int] | None
) -> NDArray[np.float32]:
    """Turn masks (N, H, W) into weights (N, 1, *size) from 0 to 1, and mirror the flipped ones.

    Each weight is the mean of the pixels that it covers. Without a size, each pixel has a weight.
    """
    size = size or (masks.shape[1], masks.shape[2])
    weights = shared_memory.empty((len(masks), 1, *size), np.float32)
    # One mask at a time is widened, because a whole batch of them would not fit in the CPU cache.
    for mask, is_flipped, out in zip(masks, flipped, weights, strict=True):
        pixels = torch.from_numpy(mask)[None, None].float()
        means = interpolate(pixels, size, mode="area")[0].numpy()
        np.divide(means[..., ::-1] if is_flipped else means, _WHITE, out=out)
    return weights


def first_frame_input(
    moments: NDArray[Any], conventions: Conventions, transform: LatentTransform
) -> NDArray[np.float32]:
    """Turn moments (N, 2C, F, h, w) into the condition that an image-to-video pipeline feeds.

    The condition is the normalised mean. If the first frame was padded to the clip's length, mask
    channels come first, which are 1 in the first latent frame and 0 in the others.
    """
    mean = transform.normalize(torch.from_numpy(moments).chunk(2, 1)[0].float())
    is_padded = conventions.get("first_frame") == "padded"
    mask_channels = conventions["temporal_downsampling"] if is_padded else 0
    count, channels, *sides = mean.shape
    condition = shared_memory.empty((count, mask_channels + channels, *sides), np.float32)
    condition[:, :mask_channels, 0] = 1
    condition[:, :mask_channels, 1:] = 0
    condition[:, mask_channels:] = mean.numpy()
    return condition
