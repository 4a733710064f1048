"""train_dit.py trains this small diffusion transformer, with a head for REPA's loss."""

import math

import torch
from torch import nn

PATCH = 2
HEAD_WIDTH = 32


class Block(nn.Module):
    """A block has attention and an MLP, which the time and the class shift, scale and gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attention = nn.MultiheadAttention(width, width // HEAD_WIDTH, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.modulation = nn.Linear(width, 6 * width)
        nn.init.zeros_(self.modulation.weight)  # Each block starts as the identity.
        nn.init.zeros_(self.modulation.bias)

    def forward(self, tokens: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shifts, scales, gates = self.modulation(condition).view(len(tokens), 3, 2, 1, -1).unbind(1)
        inner = self.norm(tokens) * (1 + scales[:, 0]) + shifts[:, 0]
        tokens = tokens + gates[:, 0] * self.attention(inner, inner, inner, need_weights=False)[0]
        inner = self.norm(tokens) * (1 + scales[:, 1]) + shifts[:, 1]
        return tokens + gates[:, 1] * self.mlp(inner)


class DiT(nn.Module):
    def __init__(
        self,
        channels: int,
        side: int,
        classes: int,
        feature_width: int,
        width: int = 64,
        depth: int = 4,
    ) -> None:
        super().__init__()
        self.embed = nn.Conv2d(channels, width, PATCH, PATCH)
        self.positions = nn.Parameter(0.02 * torch.randn((side // PATCH) ** 2, width))
        self.frequencies = nn.Buffer(torch.logspace(0, math.log10(1000), width // 2))
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.labels = nn.Embedding(classes + 1, width)  # Row 0 is for samples without a label.
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.project = nn.Sequential(
            nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, feature_width)
        )
        self.unembed = nn.ConvTranspose2d(width, channels, PATCH, PATCH)

    def forward(
        self, noisy: torch.Tensor, time: torch.Tensor, label: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the velocity, and the encoder's tokens as the middle block predicts them."""
        phases = time[:, None] * self.frequencies
        condition = self.time(torch.cat([phases.sin(), phases.cos()], 1)) + self.labels(label + 1)
        grid = self.embed(noisy)
        tokens = grid.flatten(2).mT + self.positions
        for depth, block in enumerate(self.blocks, 1):
            tokens = block(tokens, nn.functional.silu(condition))
            if depth == len(self.blocks) // 2:
                projected = self.project(tokens)
        return self.unembed(tokens.mT.reshape(grid.shape)), projected
