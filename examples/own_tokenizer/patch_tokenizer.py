"""This small tokenizer turns each patch of an image into the number of its nearest entry."""

import torch
from torch.nn import functional


class PatchTokenizer(torch.nn.Module):
    def __init__(self, codebook: torch.Tensor) -> None:
        """The codebook is (entries, 3, side, side), and holds patches of pixels in [-1, 1]."""
        super().__init__()
        self.codebook = torch.nn.Buffer(codebook)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Encode pixels (B, 3, H, W) as integer codes (B, H / side, W / side)."""
        # The nearest entry is the one for which x·c - |c|²/2 is largest.
        offsets = -self.codebook.square().sum((1, 2, 3)) / 2
        scores = functional.conv2d(pixels, self.codebook, offsets, stride=self.codebook.shape[-1])
        return scores.argmax(1)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Turn codes (B, h, w) back into pixels. Only previews need this method."""
        patches = self.codebook.flatten(1)[codes].permute(0, 3, 1, 2)
        return functional.pixel_shuffle(patches, self.codebook.shape[-1])


def load(path: str) -> PatchTokenizer:
    """Build the tokenizer. The recipe names this function as its factory, and gives its `args`."""
    return PatchTokenizer(torch.load(path))
