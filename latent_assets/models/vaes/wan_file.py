"""This module recognises Wan's VAE as its authors and ComfyUI publish it: one file, no config."""

from typing import Any

from latent_assets.errors import ModelError
from latent_assets.models.checkpoints import tensor_shapes
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes.families import WAN

ORIGINAL_MARKER = "encoder.head.0.gamma"
"""Only the authors' layout has a tensor of this name."""

_FIRST_WEIGHTS = "encoder.conv1.weight"
# The statistics are in Wan's code, and not in the file. Qwen-Image has the same ones.
_WAN_2_1 = {
    "_class_name": WAN,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
    "latents_mean": [
        *(-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508),
        *(0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921),
    ],
    "latents_std": [
        *(2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743),
        *(3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160),
    ],
}


def wan_config(files: ModelFiles) -> dict[str, Any] | None:
    """Return the diffusers config of a file in Wan's layout, or None for any other file."""
    shapes = tensor_shapes(files.weights[0])
    if not shapes.keys() >= {ORIGINAL_MARKER, _FIRST_WEIGHTS}:
        return None
    width, pixel_channels, *_ = shapes[_FIRST_WEIGHTS]
    if pixel_channels != 3:
        raise ModelError(
            f"{files.name} looks like the VAE of Wan 2.2's 5B model, which diffusers cannot load "
            "from one file. Use Wan-AI/Wan2.2-TI2V-5B-Diffusers, or for a 14B model Wan2.1_VAE.pth."
        )
    return _WAN_2_1 | {"base_dim": width}
