"""The decoder halves of the VAEs. Only previews use them, on the CPU and in float32."""

import warnings
from collections import OrderedDict
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder
from diffusers.models.autoencoders.vae import Decoder as KlDecoder

from latent_assets.errors import ModelError
from latent_assets.models.decoder import Decoder
from latent_assets.models.keys import KeyMap
from latent_assets.models.repository import ModelFiles, configured
from latent_assets.models.vaes.kl_keys import decoder_keys
from latent_assets.models.vaes.kl_network import with_linear_attention
from latent_assets.models.weights import building, load_strictly, read_weights

_SHARED_WITH_ENCODER = (
    *("block_out_channels", "layers_per_block", "act_fn"),
    *("norm_num_groups", "mid_block_add_attention"),
)
_OOBLECK_CONFIG = {"decoder_channels": 128, "decoder_input_channels": 64}


def load_kl_decoder(
    files: ModelFiles, encoder: dict[str, Any], pixel_range: tuple[float, float]
) -> Decoder:
    """`encoder` is the encoder's config. The tensors tell the rest, as a lone file has no other."""
    levels, channels = len(encoder["block_out_channels"]), encoder["latent_channels"]
    tensors = with_linear_attention(read_weights(files, decoder_keys(levels)))
    if "decoder.conv_out.weight" not in tensors:
        raise ModelError(f"{files.name} holds no decoder.")
    attends = (f"decoder.up_blocks.{n}.attentions.0.to_q.weight" in tensors for n in range(levels))
    blocks = ["AttnUpDecoderBlock2D" if has else "UpDecoderBlock2D" for has in attends]
    layers: OrderedDict[str, torch.nn.Module] = OrderedDict()
    with building(files.name):
        if "post_quant_conv.weight" in tensors:
            layers["post_quant_conv"] = torch.nn.Conv2d(channels, channels, 1)
        shared = {key: encoder[key] for key in _SHARED_WITH_ENCODER}
        if narrower := files.config.get("decoder_block_out_channels"):
            shared["block_out_channels"] = narrower
        layers["decoder"] = KlDecoder(channels, 3, tuple(blocks), **shared)
    load_strictly(body := torch.nn.Sequential(layers), tensors, files.name)
    return Decoder(body, pixel_range)


def load_oobleck_decoder(files: ModelFiles, encoder: dict[str, Any]) -> Decoder:
    width, channels = configured(files.config, _OOBLECK_CONFIG).values()
    ratios, multiples = encoder["downsampling_ratios"][::-1], encoder["channel_multiples"]
    with building(files.name), warnings.catch_warnings(action="ignore", category=FutureWarning):
        body = OobleckDecoder(width, channels, encoder["audio_channels"], ratios, multiples)  # type: ignore[no-untyped-call]
    load_strictly(body, read_weights(files, KeyMap(prefixes=["decoder."])), files.name)
    return Decoder(body)
