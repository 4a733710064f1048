"""The encoder half of an `AutoencoderOobleck`, for clips of any length in bounded memory."""

import warnings
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckEncoder
from torch.nn import functional

from latent_assets.models.contract import Network
from latent_assets.models.keys import KeyMap
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import building, load_strictly, read_weights

WINDOW_FRAMES = 256
_MIN_STD = 1e-4
_KEYS = KeyMap(prefixes=["encoder."])


class _Moments(torch.nn.Module):
    """(B, channels, samples) to mean and log-variance, (B, 2C, frames).

    A frame depends only on the samples near it. So windows that overlap by that reach give the
    values of the whole clip, which diffusers' own tiling does not promise.
    """

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.hop, reach = 1, 0
        for layer in _convolutions(encoder):
            span = (layer.kernel_size[0] - 1) * layer.dilation[0]
            reach += max(int(layer.padding[0]), span - int(layer.padding[0])) * self.hop
            self.hop *= layer.stride[0]
        self.margin = -(-reach // self.hop)

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        frames, windows = clips.shape[-1] // self.hop, []
        for start in range(0, frames, WINDOW_FRAMES):
            first, stop = max(start - self.margin, 0), start + WINDOW_FRAMES
            encoded = self.encoder(clips[..., first * self.hop : (stop + self.margin) * self.hop])
            windows.append(encoded[..., start - first : stop - first if stop < frames else None])
        # In float32, since the square of the smallest std is 0 in float16.
        mean, scale = torch.cat(windows, dim=-1).float().chunk(2, dim=1)
        return torch.cat([mean, (functional.softplus(scale) + _MIN_STD).square().log()], dim=1)


def load_encoder(files: ModelFiles, config: dict[str, Any]) -> Network:
    with building(files.name), warnings.catch_warnings(action="ignore", category=FutureWarning):
        encoder = OobleckEncoder(**config)  # type: ignore[no-untyped-call]
    load_strictly(encoder, read_weights(files, _KEYS), files.name)
    # Once here, and not on every call.
    for layer in _convolutions(encoder):
        torch.nn.utils.remove_weight_norm(layer)
    body = _Moments(encoder).eval().requires_grad_(False)
    # Compiled whole, the loop over windows would be unrolled anew for each length.
    return Network(torch.nn.Identity(), body, compiled_part="encoder")


def _convolutions(encoder: torch.nn.Module) -> list[torch.nn.Conv1d]:
    """In the order in which they run."""
    return [layer for layer in encoder.modules() if isinstance(layer, torch.nn.Conv1d)]
