"""These are diffusers' video VAEs with their real strides, few channels and seeded weights."""

import diffusers
import numpy as np
import torch

from latent_assets.models import find_video_vae
from latent_assets.recipe import VaeSettings
from latent_assets.recipe.sections.video import VideoSettings

_WAN = {"base_dim": 8, "num_res_blocks": 1}
_FOUR_LEVELS = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 4}
_LTX = {"latent_channels": 8, "layers_per_block": [1] * 5, "scaling_factor": 0.9}
_LATER_LTX = _LTX | {
    "block_out_channels": [8, 16, 32, 64],
    "spatio_temporal_scaling": [True] * 4,
    "downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
    "decoder_block_out_channels": [8, 16, 32],
    "decoder_layers_per_block": [1] * 4,
    "decoder_spatio_temporal_scaling": [True] * 3,
    "decoder_inject_noise": [False] * 4,
    "upsample_residual": [True] * 3,
    "upsample_factor": [2] * 3,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
CONFIGS = {
    "Wan 2.1": ("AutoencoderKLWan", _WAN),
    "Wan 2.2 5B": (
        "AutoencoderKLWan",
        _WAN
        | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
        | {"scale_factor_spatial": 16},
    ),
    "HunyuanVideo": ("AutoencoderKLHunyuanVideo", _FOUR_LEVELS),
    "HunyuanVideo 1.5": (
        "AutoencoderKLHunyuanVideo15",
        {"latent_channels": 4, "block_out_channels": [8] * 5, "layers_per_block": 1},
    ),
    "LTX-Video": (
        "AutoencoderKLLTXVideo",
        _LTX
        | {"block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4}
        | {"decoder_layers_per_block": [1] * 5},
    ),
    "LTX-Video 0.9.5": (
        "AutoencoderKLLTXVideo",
        _LATER_LTX
        | {"down_block_types": ["LTXVideo095DownBlock3D"] * 4, "timestep_conditioning": True}
        | {"block_out_channels": [8, 16, 32, 64, 128]},
    ),
    "LTX-2": ("AutoencoderKLLTX2Video", _LATER_LTX | {"decoder_spatial_padding_mode": "zeros"}),
    "CogVideoX": ("AutoencoderKLCogVideoX", _FOUR_LEVELS),
    "Mochi": (
        "AutoencoderKLMochi",
        {f"{half}_block_out_channels": [32] * 4 for half in ("encoder", "decoder")}
        | {"layers_per_block": [1] * 5},
    ),
}


def save_video_vae(folder, name="Wan 2.1", **changes):
    """Save a VAE in `folder`, and return diffusers' model."""
    torch.manual_seed(0)
    kind, config = CONFIGS[name]
    vae = getattr(diffusers, kind)(**config | changes).eval().requires_grad_(False)
    for key, tensor in vae.state_dict().items():
        # These tensors start as zeros or ones, which would hide that they are not applied.
        if key.endswith(("gamma", "latents_mean", "latents_std")):
            tensor.uniform_(0.5, 1.5)
    vae.save_pretrained(folder)
    return vae


def video_vae(model, video=None, **settings):
    clips = VideoSettings(**{"size": 32, "frames": 1} | (video or {}))
    return find_video_vae(VaeSettings(model=str(model), **settings), clips)


def noise_clips(frames, height=32, width=64, count=2):
    shape = count, frames, height, width, 3
    return list(np.random.default_rng(frames).integers(256, size=shape, dtype=np.uint8))


def signed(clips):
    """Return clips (F, H, W, 3) in uint8 as diffusers takes them."""
    return torch.tensor(np.stack(clips)).permute(0, 4, 1, 2, 3).contiguous() / 127.5 - 1


def moments_by_diffusers(vae, clips):
    return np.concatenate([vae.encode(signed([c])).latent_dist.parameters.numpy() for c in clips])
