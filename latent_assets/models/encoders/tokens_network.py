"""What comes before and after any timm model."""

from typing import Any

import torch
from torch.nn import functional

from latent_assets.models.contract import Network
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.cpu.transformer import blocks_side_by_side, faster_block
from latent_assets.models.encoders.tokens import Pixels


def as_network(fed: Pixels, tokens: "PatchTokens") -> Network:
    return Network(
        NormalizeAndResize(fed),
        tokens,
        cpu_substitutes=[blocks_side_by_side, faster_block, faster_linear],
    )


class NormalizeAndResize(torch.nn.Module):
    def __init__(self, fed: Pixels) -> None:
        super().__init__()
        self.mean = torch.nn.Buffer(torch.tensor(fed.mean).view(3, 1, 1))
        self.std = torch.nn.Buffer(torch.tensor(fed.std).view(3, 1, 1))
        self.side = fed.input_side
        self.antialias = fed.antialias

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        normalized = (pixels - self.mean) / self.std
        if normalized.shape[-1] == self.side:
            return normalized
        return functional.interpolate(
            normalized, self.side, mode="bicubic", antialias=self.antialias
        )


class PatchTokens(torch.nn.Module):
    """A model's features as (B, tokens, channels), without class tokens and registers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.prefix_tokens = getattr(model, "num_prefix_tokens", 0)
        self.has_channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.model.forward_features(pixels)
        if features.ndim == 3:
            return features[:, self.prefix_tokens :]
        return (features if self.has_channels_last else features.permute(0, 2, 3, 1)).flatten(1, 2)
