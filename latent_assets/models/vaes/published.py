"""Enough of well-known models, by the last part of their names, to describe their caches."""

from typing import Any

from latent_assets.models.vaes import kl, oobleck


def _kl(levels: int, latent_channels: int, scale: float) -> dict[str, Any]:
    return {
        "_class_name": kl.CLASS,
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "latent_channels": latent_channels,
        "scaling_factor": scale,
    }


SD_SCALE, SDXL_SCALE, MAR_SCALE = 0.18215, 0.13025, 0.2325

PUBLISHED_CONFIGS: dict[str, dict[str, Any]] = {
    "sd-vae-ft-mse": _kl(4, 4, SD_SCALE),
    "sd-vae-ft-ema": _kl(4, 4, SD_SCALE),
    "sdxl-vae": _kl(4, 4, SDXL_SCALE),
    "sdxl-vae-fp16-fix": _kl(4, 4, SDXL_SCALE),
    "stable-diffusion-xl-base-0.9": _kl(4, 4, SDXL_SCALE),
    "stable-diffusion-xl-base-1.0": _kl(4, 4, SDXL_SCALE),
    "kl16.ckpt": _kl(5, 16, MAR_SCALE),
    "stable-audio-open-1.0": {"_class_name": oobleck.CLASS},
}
