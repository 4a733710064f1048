"""This module adapts the producers of `samples.py` to a recipe for video.

A batch of clips is (B, 3, F, H, W) in [0, 1]. The moments are of whole clips, whereas the features
and the column `first_frame` are of an excerpt that is made from each clip's first frame.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from latent_assets.errors import RecipeError
from latent_assets.recipe import Recipe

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


@contextmanager
def naming_the_section(recipe: Recipe) -> Iterator[None]:
    """Name the keys of `video` in errors, as the checks that images share name those of `image`."""
    try:
        yield
    except RecipeError as error:
        if not recipe.video:
            raise
        keys = "|".join(type(recipe.video).model_fields)
        raise RecipeError(re.sub(rf"\bimage(?=\.({keys})\b)", "video", str(error))) from None
