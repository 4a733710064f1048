"""This module speeds up the residual blocks of Wan's encoder, which take nearly all of its time.

Wan encodes a clip's first frame, and then four frames at a time. Each causal convolution remembers
its last two input frames in a list that diffusers hands from block to block. The blocks here keep
that protocol, so memory still does not grow with a clip's length. They work channels-last, and run
the first frame through a third of each kernel, since the rest would meet only zeros.
"""

from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock
from torch import Tensor, nn
from torch.nn import functional

from latent_assets.models.cpu.winograd import WinogradConvolution

_FRAMES_REMEMBERED = 2
_MIN_NORM = 1e-12  # diffusers' norm divides by at least this number.
_MIN_CHANNELS_FOR_WINOGRAD = 64


def channels_last_block(layer: Any) -> nn.Module | None:
    """Return a faster block for a GPU."""
    return _Block(layer, _ChannelsLastStep) if _suits(layer) else None


def winograd_block(layer: Any) -> nn.Module | None:
    """Return a faster block for float32 on a CPU."""
    suits = _suits(layer) and layer.in_dim >= _MIN_CHANNELS_FOR_WINOGRAD
    return _Block(layer, _WinogradStep) if suits else None


def _suits(layer: Any) -> bool:
    return type(layer) is WanResidualBlock and isinstance(layer.nonlinearity, nn.SiLU)


class _Block(nn.Module):
    """This block may overwrite its input in place, which is safe as the encoder never reuses it."""

    def __init__(self, plain: Any, step: type[nn.Module]) -> None:
        super().__init__()
        self.first, self.second = step(plain.norm1, plain.conv1), step(plain.norm2, plain.conv2)
        self.shortcut = plain.conv_shortcut

    def forward(self, features: Tensor, feat_cache: list[Any], feat_idx: list[int]) -> Tensor:
        """Continue the clips with the frames (B, C, F, H, W). The names are those of diffusers."""
        slot = feat_idx[0]
        feat_idx[0] += 2
        frames = features.movedim(1, -1).contiguous()
        hidden, feat_cache[slot] = self.first(frames, feat_cache[slot])
        if isinstance(self.shortcut, nn.Conv3d):
            frames = functional.linear(frames, self.shortcut.weight.flatten(1), self.shortcut.bias)
        frames, feat_cache[slot + 1] = self.second(hidden, feat_cache[slot + 1], frames)
        output: Tensor = frames.movedim(-1, 1)
        return output


class _ChannelsLastStep(nn.Module):
    """A step is a norm, SiLU and a causal convolution, on frames (B, F, H, W, C).

    A step takes what it remembered of the earlier frames, or None at a clip's start, and returns
    what it remembers now. If it is given a `residual`, it adds its result to that in place.
    """

    def __init__(self, norm: Any, convolution: Any) -> None:
        super().__init__()
        weight = convolution.weight.detach()
        self.gain, self.bias = nn.Buffer(norm.gamma.flatten()), convolution.bias
        self.weight = nn.Buffer(weight.contiguous(memory_format=torch.channels_last_3d))
        self.last_tap = nn.Buffer(weight[:, :, -1].contiguous(memory_format=torch.channels_last))

    def forward(
        self, frames: Tensor, earlier: Tensor | None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        normalized = functional.rms_norm(
            frames, self.gain.shape, self.gain, eps=_MIN_NORM**2 / len(self.gain)
        )
        known = functional.silu(normalized, inplace=True)
        if earlier is None:
            image = known.squeeze(1).movedim(-1, 1)
            output = functional.conv2d(image, self.last_tap, self.bias, padding=1).unsqueeze(2)
            remembered = torch.cat([torch.zeros_like(known), known], dim=1)
        else:
            known = torch.cat([earlier, known], dim=1)
            clips = known.movedim(-1, 1)
            output = functional.conv3d(clips, self.weight, self.bias, padding=(0, 1, 1))
            remembered = known[:, -_FRAMES_REMEMBERED:].clone()  # A view would keep all frames.
        output = output.movedim(1, -1)
        return output if residual is None else residual.add_(output), remembered


class _WinogradStep(nn.Module):
    """This step does the same one clip at a time, and remembers frames without copying them."""

    def __init__(self, norm: Any, convolution: Any) -> None:
        super().__init__()
        self._gain = norm.gamma.flatten() * norm.scale
        self._channels = convolution.out_channels
        self._convolution = WinogradConvolution(convolution)

    def forward(
        self, frames: Tensor, earlier: list[list[Tensor]] | None, residual: Tensor | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        out = frames.new_empty(*frames.shape[:-1], self._channels) if residual is None else residual
        remembered = []
        for number, clip in enumerate(frames):
            known = [*(earlier[number] if earlier else ()), *map(self._activated, clip)]
            self._convolve(known, out[number], adds=residual is not None)
            if not earlier:
                known.insert(0, frames.new_zeros(()).expand_as(known[0]))
            remembered.append(known[-_FRAMES_REMEMBERED:])
        return out, remembered

    def _activated(self, frame: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(frame, dim=-1, keepdim=True)
        scales = norms.clamp_(min=_MIN_NORM).reciprocal_()
        return functional.silu((frame * scales).mul_(self._gain), inplace=True)

    def _convolve(self, known: list[Tensor], out: Tensor, adds: bool) -> None:
        def fill(frames: slice, rows: slice, band: Tensor) -> None:
            for frame, target in zip(known[frames], band, strict=True):
                target.copy_(frame[rows])

        self._convolution(fill, out, adds, earlier=len(known) - len(out))
