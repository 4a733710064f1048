"""Real model classes with seeded weights."""

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "diffusion_pytorch_model.safetensors"


def save_vae(folder, widths=(8, 16, 16, 16), saving=None, **config):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
        **{"norm_num_groups": 4, **config},
    ).save_pretrained(folder, **(saving or {}))
    return folder


def edit_weights(folder, edit):
    """Call `edit` on a saved VAE's tensors, and save them again."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)
    return folder
