"""This module loads the encoder or the decoder of each family of VAE into diffusers' layers.

Every encoder is wrapped so that it returns moments: the means, and then the log-variances.
"""

import warnings
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders import vae as kl
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder, OobleckEncoder
from torch import Tensor, nn
from torch.nn import functional

from latent_assets.errors import ModelError
from latent_assets.models.checkpoints import KeyMap, tensor_shapes
from latent_assets.models.contract import Network
from latent_assets.models.cpu.kl_encoder import depth_first, exact_norm, faster_residual
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.decoder import Decoder
from latent_assets.models.repository import ModelFiles, configured
from latent_assets.models.vaes.attention import set_attention
from latent_assets.models.vaes.families import DC
from latent_assets.models.vaes.kl_keys import KL_KEYS, decoder_keys
from latent_assets.models.vaes.wan_file import ORIGINAL_MARKER
from latent_assets.models.weights import Tensors, building, load_strictly, read_weights
from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.recipe import VaeSettings

Config = dict[str, Any]

WINDOW_FRAMES = 256
_MIN_STD = 1e-4
_SHARED_WITH_ENCODER = (
    *("block_out_channels", "layers_per_block", "act_fn"),
    *("norm_num_groups", "mid_block_add_attention"),
)
# Wan 2.2's published config has this key for the decoder's range, which diffusers has dropped.
_RETIRED_KEY = "clip_output"
ENCODING, DECODING = ("encoder", "quant_conv"), ("decoder", "post_quant_conv")


class _ToSignedRange(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels * 2 - 1


def _load_kl_encoder(files: ModelFiles, config: Config, settings: VaeSettings) -> Network:
    arguments, body = dict(config), nn.Sequential()
    channels, has_quant_conv = arguments.pop("latent_channels"), arguments.pop("use_quant_conv")
    with building(files.name):
        body.add_module("encoder", kl.Encoder(out_channels=channels, **arguments))
        if has_quant_conv:
            body.add_module("quant_conv", nn.Conv2d(2 * channels, 2 * channels, 1))
    load_strictly(body, _with_linear_attention(read_weights(files, KL_KEYS)), files.name)
    set_attention(body, settings.attention)
    network = fed_with_pixels(body, settings)
    return network._replace(
        cpu_substitutes=[depth_first, faster_residual, exact_norm, faster_linear],
        gpu_substitutes=[_fused_encoder],
        rescalable=_rescalable_layers(network.body),
    )


def _load_kl_decoder(files: ModelFiles, config: Config, settings: VaeSettings) -> Decoder:
    """Build the decoder from the encoder's config and the tensors, as a file may have no config."""
    levels, channels = len(config["block_out_channels"]), config["latent_channels"]
    tensors = _with_linear_attention(read_weights(files, decoder_keys(levels)))
    if "decoder.conv_out.weight" not in tensors:
        raise ModelError(f"{files.name} holds no decoder.")
    attends = (f"decoder.up_blocks.{n}.attentions.0.to_q.weight" in tensors for n in range(levels))
    blocks = ["AttnUpDecoderBlock2D" if has else "UpDecoderBlock2D" for has in attends]
    body = nn.Sequential()
    with building(files.name):
        if "post_quant_conv.weight" in tensors:
            body.add_module("post_quant_conv", nn.Conv2d(channels, channels, 1))
        shared = {key: config[key] for key in _SHARED_WITH_ENCODER}
        if narrower := files.config.get("decoder_block_out_channels"):
            shared["block_out_channels"] = narrower
        body.add_module("decoder", kl.Decoder(channels, 3, tuple(blocks), **shared))
    load_strictly(body, tensors, files.name)
    return Decoder(body, settings.pixel_range)


def fed_with_pixels(body: nn.Module, settings: VaeSettings) -> Network:
    stretch = _ToSignedRange() if settings.pixel_range == (-1, 1) else nn.Identity()
    if settings.cast_pixels_first:
        stretch, body = nn.Identity(), nn.Sequential(stretch, body)
    return Network(stretch, body)


def _with_linear_attention(tensors: Tensors) -> Tensors:
    """Convert the 1x1 convolutions of older layouts to the linear layers that diffusers has."""
    return {
        name: tensor.squeeze((2, 3)) if ".attentions." in name and tensor.ndim == 4 else tensor
        for name, tensor in tensors.items()
    }


def _fused_encoder(layer: nn.Module) -> nn.Module | None:
    # Triton is imported lazily, since torch installs it only on Linux with CUDA.
    from latent_assets.models.gpu.kl_encoder import fused_encoder

    return fused_encoder(layer)


def _rescalable_layers(body: nn.Module) -> dict[str, torch.dtype]:
    """Return the layers that may run rescaled, each with the type of its output.

    The first convolution is left out, as it costs little and its rounding would matter most.
    Queries, keys and values stay in float16, so that the attention runs in that type too.
    """
    return {
        name: torch.float16 if name.endswith(("to_q", "to_k", "to_v")) else torch.float32
        for name, layer in body.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear) and not name.endswith(("conv_in", "quant_conv"))
    }


class _OnOneFrame(nn.Module):
    """This layer runs a causal 3D convolution in 2D, as all earlier frames are zero padding."""

    def __init__(self, causal: Any) -> None:
        super().__init__()
        weight = causal.weight[:, :, -1].clone()
        padding = causal._padding[2], causal._padding[0]
        self.flat = nn.Conv2d(1, 1, weight.shape[2:], causal.stride[1:], padding, device="meta")
        self.flat.weight, self.flat.bias = nn.Parameter(weight, requires_grad=False), causal.bias

    def forward(self, frames: Tensor, earlier_frames: None = None) -> Tensor:
        output: Tensor = self.flat(frames.squeeze(2))
        return output.unsqueeze(2)


class _ImageEncoder(nn.Module):
    """This layer runs a video VAE's encoder on images, each as a clip of one frame."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.patch = vae.config.get("patch_size") or 1
        self.encoder, self.quant_conv = vae.encoder, vae.quant_conv
        for name, layer in list(self.named_modules()):
            if isinstance(layer, nn.Conv3d):
                self.set_submodule(name, _OnOneFrame(layer))

    def forward(self, pixels: Tensor) -> Tensor:
        if self.patch > 1:  # Wan orders a patch by columns, and torch by rows.
            pixels = functional.pixel_unshuffle(pixels.mT, self.patch).mT
        moments: Tensor = self.quant_conv(self.encoder(pixels.unsqueeze(2)))
        return moments.squeeze(2)


class _WithoutNoise(nn.Module):
    """This layer appends the minimum log-variance, so that plain latents can be read as moments."""

    def forward(self, latents: Tensor) -> Tensor:
        return torch.cat([latents, torch.full_like(latents, LOG_VARIANCE_RANGE[0])], dim=1)


def _load_wan_or_dc_encoder(files: ModelFiles, config: Config, settings: VaeSettings) -> Network:
    vae = load_half(files, ENCODING)
    is_dc = files.config["_class_name"] == DC
    body = nn.Sequential(vae.encoder, _WithoutNoise()) if is_dc else _ImageEncoder(vae)
    return fed_with_pixels(body.eval(), settings)


def _load_wan_or_dc_decoder(files: ModelFiles, config: Config, settings: VaeSettings) -> Decoder:
    vae = load_half(files, DECODING)
    if files.config["_class_name"] == DC:
        return Decoder(vae.decoder, settings.pixel_range)
    return Decoder(vae, settings.pixel_range, lambda z: vae.decode(z.unsqueeze(2)).sample[:, :, 0])


def load_half(files: ModelFiles, parts: tuple[str, ...]) -> Any:
    """Return the model of diffusers' class, with only the submodules `ENCODING` or `DECODING`."""
    kind = files.config["_class_name"]
    # from_config would only warn about keys from a newer release, and build the wrong model.
    arguments = {k: v for k, v in files.config.items() if k[:1] != "_" and k != _RETIRED_KEY}
    if not hasattr(diffusers, kind):
        raise ModelError(f"{files.name} is of the class {kind}, which needs a newer diffusers.")
    with building(files.name):
        vae = getattr(diffusers, kind)(**arguments)
    # The rest is removed, since what is on the meta device cannot be moved.
    for name in dict(vae.named_children()).keys() - parts:
        setattr(vae, name, nn.Identity())
    for name in dict(vae.named_buffers(recurse=False)):
        setattr(vae, name, None)
    wanted = KeyMap(wanted="|".join(rf"{part}\." for part in parts))
    if ORIGINAL_MARKER in tensor_shapes(files.weights[0]):
        from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

        converted = convert_wan_vae_to_diffusers(read_weights(files, KeyMap()))  # type: ignore[no-untyped-call]
        tensors = {name: converted[name] for name in wanted.resolve(converted)}
    else:
        tensors = read_weights(files, wanted)
    load_strictly(vae, tensors, files.name)
    return vae


class _ClipEncoder(nn.Module):
    """This layer turns clips (B, channels, samples) into moments (B, 2C, frames), by windows.

    A frame depends only on its receptive field. So windows that overlap by that much give the same
    values as encoding the whole clip, which diffusers' own tiling does not guarantee.
    """

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.hop, reach = 1, 0
        for layer in _convolutions(encoder):
            span = (layer.kernel_size[0] - 1) * layer.dilation[0]
            reach += max(int(layer.padding[0]), span - int(layer.padding[0])) * self.hop
            self.hop *= layer.stride[0]
        self.margin = -(-reach // self.hop)

    def forward(self, clips: Tensor) -> Tensor:
        frames, windows = clips.shape[-1] // self.hop, []
        for start in range(0, frames, WINDOW_FRAMES):
            first, stop = max(start - self.margin, 0), start + WINDOW_FRAMES
            encoded = self.encoder(clips[..., first * self.hop : (stop + self.margin) * self.hop])
            windows.append(encoded[..., start - first : stop - first if stop < frames else None])
        # The rest is in float32, since the square of the smallest std is 0 in float16.
        mean, scale = torch.cat(windows, dim=-1).float().chunk(2, dim=1)
        return torch.cat([mean, (functional.softplus(scale) + _MIN_STD).square().log()], dim=1)


def _load_oobleck_encoder(files: ModelFiles, config: Config, settings: VaeSettings) -> Network:
    encoder = _oobleck_half(files, "encoder.", OobleckEncoder, **config)
    # The weight norm is applied once here, and not on every call.
    for layer in _convolutions(encoder):
        nn.utils.remove_weight_norm(layer)
    body = _ClipEncoder(encoder).eval().requires_grad_(False)
    # Compiling the whole body would unroll the loop over windows again for each clip length.
    return Network(nn.Identity(), body, compiled_part="encoder")


def _load_oobleck_decoder(files: ModelFiles, config: Config, settings: VaeSettings) -> Decoder:
    sizes = configured(files.config, {"decoder_channels": 128, "decoder_input_channels": 64})
    levels = config["downsampling_ratios"][::-1], config["channel_multiples"]
    arguments = *sizes.values(), config["audio_channels"], *levels
    return Decoder(_oobleck_half(files, "decoder.", OobleckDecoder, *arguments))


def _oobleck_half(
    files: ModelFiles, prefix: str, kind: Any, *arguments: Any, **options: Any
) -> Any:
    with building(files.name), warnings.catch_warnings(action="ignore", category=FutureWarning):
        half = kind(*arguments, **options)
    load_strictly(half, read_weights(files, KeyMap(prefixes=[prefix])), files.name)
    return half


def _convolutions(encoder: nn.Module) -> list[nn.Conv1d]:
    """Return the convolutions in the order in which they run."""
    return [layer for layer in encoder.modules() if isinstance(layer, nn.Conv1d)]


LOADERS = {
    "kl": (_load_kl_encoder, _load_kl_decoder),
    "wan or dc": (_load_wan_or_dc_encoder, _load_wan_or_dc_decoder),
    "oobleck": (_load_oobleck_encoder, _load_oobleck_decoder),
}
