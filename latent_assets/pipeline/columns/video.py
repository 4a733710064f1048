"""This module adapts the producers of `samples.py` to a recipe for video.

A batch of clips is (B, 3, F, H, W) in [0, 1]. The moments are of whole clips, whereas the features
and the column `first_frame` are of an excerpt that is made from each clip's first frame.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Excerpt = Callable[["Tensor"], "Tensor"]

_MID_GREY = 0.5


def first_frame_as_image(clips: "Tensor") -> "Tensor":
    return clips[:, :, 0]


def _first_frame_alone(clips: "Tensor") -> "Tensor":
    return clips[:, :, :1]


def _first_frame_padded(clips: "Tensor") -> "Tensor":
    padded = clips.new_full(clips.shape, _MID_GREY)
    padded[:, :, 0] = clips[:, :, 0]
    return padded


FIRST_FRAMES: dict[str, Excerpt] = {"alone": _first_frame_alone, "padded": _first_frame_padded}
"""Each value of the convention `first_frame` has the function that makes the VAE's input."""
