"""This module chooses the part of a video clip that a preview decodes, so that its cost is bounded.

A video VAE is causal or nearly so, and convolutional. So the first latent frames decode to the
clip's first frames, and a window of the latents decodes to about that window of the picture.
"""

from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from latent_assets.conventions import Conventions

_MAX_FRAMES_DECODED = 9
# This is also the side of a tile when diffusers decodes with Wan's or HunyuanVideo's VAE in tiles.
_MAX_SIDE_OF_A_CLIP = 256
_MAX_SIDE_OF_AN_IMAGE = 768  # An image has as many pixels then as nine frames of a clip.


class Excerpt(NamedTuple):
    """An excerpt is the start and the middle of a clip, as slices of (frames, height, width)."""

    of_latents: tuple[slice, slice, slice]
    of_pixels: tuple[slice, slice, slice]

    @classmethod
    def of_moments(cls, moments: NDArray[Any], conventions: Conventions) -> Self:
        """Choose the excerpt of one clip's moments, which are (channels, frames, height, width)."""
        in_time, in_space = conventions.get("temporal_downsampling", 1), conventions["downsampling"]
        frames, height, width = moments.shape[-3:]
        frames = min(frames, 1 + (_MAX_FRAMES_DECODED - 1) // in_time)
        side = _MAX_SIDE_OF_AN_IMAGE if frames == 1 else _MAX_SIDE_OF_A_CLIP
        down, across = _middle(height, side // in_space), _middle(width, side // in_space)
        return cls(
            (slice(frames), down, across),
            (
                slice(1 + (frames - 1) * in_time),
                slice(down.start * in_space, down.stop * in_space),
                slice(across.start * in_space, across.stop * in_space),
            ),
        )


def _middle(length: int, most: int) -> slice:
    kept = min(length, most)
    start = (length - kept) // 2
    return slice(start, start + kept)
