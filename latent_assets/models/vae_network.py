"""The encoder half of an `AutoencoderKL`."""

from collections import OrderedDict
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Encoder

from latent_assets.errors import ModelError
from latent_assets.models.contract import Network
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import load_strictly, read_weights

_OLD_ATTENTION_NAMES = [
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
]


class _ToSignedRange(torch.nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels * 2 - 1


def load_encoder(files: ModelFiles, config: dict[str, Any]) -> Network:
    try:
        body = _empty_encoder(config)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"diffusers cannot build {files.name} from its config ({error}). "
            "Check the config, or upgrade diffusers."
        ) from error
    tensors = read_weights(
        files,
        wanted=lambda name: not name.startswith(("decoder.", "post_quant_conv.")),
        renames=_OLD_ATTENTION_NAMES,
    )
    load_strictly(body, tensors, files.name)
    return Network(_ToSignedRange(), body)


def _empty_encoder(config: dict[str, Any]) -> torch.nn.Module:
    arguments = dict(config)
    moment_channels = 2 * arguments.pop("latent_channels")
    has_quant_conv = arguments.pop("use_quant_conv")
    with torch.device("meta"):
        body = torch.nn.Sequential(
            OrderedDict(encoder=Encoder(out_channels=moment_channels // 2, **arguments))
        )
        if has_quant_conv:
            body.add_module("quant_conv", torch.nn.Conv2d(moment_channels, moment_channels, 1))
    return body
