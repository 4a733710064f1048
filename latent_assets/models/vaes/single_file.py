"""An `AutoencoderKL` in one file with no config: MAR's KL-16, an SD VAE, or a whole SD model."""

import logging
import re
from collections.abc import Collection
from typing import Any

from latent_assets.errors import ModelError
from latent_assets.models.checkpoints import tensor_shapes
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes import kl, published
from latent_assets.models.vaes.kl_keys import KL_KEYS
from latent_assets.recipe import VaeSettings

logger = logging.getLogger(__name__)

# By the number of levels and of latent channels.
_SD, _KL_16 = (4, 4), (5, 16)
# A whole model's text encoders tell which it is. A VAE alone looks the same for both.
_SCALE_BY_NEIGHBOUR = {
    "conditioner.embedders.": published.SDXL_SCALE,
    "cond_stage_model.": published.SD_SCALE,
}


def infer_config(files: ModelFiles, settings: VaeSettings) -> dict[str, Any]:
    """The diffusers config that the tensors' names and shapes imply."""
    in_file = tensor_shapes(files.weights[0])
    shapes = {ours: in_file[theirs] for theirs, ours in KL_KEYS.resolve(in_file).items()}

    def numbers(pattern: str) -> set[int]:
        return {int(found[1]) for name in shapes if (found := re.match(pattern, name))}

    try:
        levels = max(numbers(r"encoder\.down_blocks\.(\d+)")) + 1
        layers = max(numbers(r"encoder\.down_blocks\.\d+\.resnets\.(\d+)")) + 1
        widths = [
            shapes[f"encoder.down_blocks.{n}.resnets.0.conv1.weight"][0] for n in range(levels)
        ]
        in_channels = shapes["encoder.conv_in.weight"][1]
        channels = shapes["encoder.conv_out.weight"][0] // 2
    except (KeyError, ValueError, IndexError):
        raise ModelError(
            f"{files.name} holds no whole encoder of a KL autoencoder. Give MAR's kl16.ckpt, "
            "a Stable Diffusion checkpoint or its VAE, or a diffusers folder, as audio needs."
        ) from None
    # What the known architectures have is demanded, so that a file without it is refused.
    attending = numbers(r"encoder\.down_blocks\.(\d+)\.attentions")
    attending |= {levels - 1} if (levels, channels) == _KL_16 else set()
    return {
        "_class_name": kl.CLASS,
        "in_channels": in_channels,
        "down_block_types": [
            "AttnDownEncoderBlock2D" if level in attending else "DownEncoderBlock2D"
            for level in range(levels)
        ],
        "block_out_channels": widths,
        "layers_per_block": layers,
        "latent_channels": channels,
        "use_quant_conv": "quant_conv.weight" in shapes or (levels, channels) in (_SD, _KL_16),
        "scaling_factor": _scale((levels, channels), in_file, settings),
    }


def _scale(
    architecture: tuple[int, int], names: Collection[str], settings: VaeSettings
) -> float | None:
    if architecture != _SD:
        return published.MAR_SCALE if architecture == _KL_16 else None
    for neighbour, scale in _SCALE_BY_NEIGHBOUR.items():
        if any(neighbour in name for name in names):
            return scale
    if given := settings.scaling_factor or settings.assumed_scaling_factor:
        return given
    logger.warning(
        "%s does not state its scale, so it is taken as SD 1.x's, %s. "
        "Set vae.scaling_factor; SDXL's is %s.",
        *(settings.model, published.SD_SCALE, published.SDXL_SCALE),
    )
    return published.SD_SCALE
