"""The section `video` makes a recipe one for clips, and says how a video is cut into them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from latent_assets.errors import RecipeError
from latent_assets.recipe.fields import Count, Positive, as_list
from latent_assets.recipe.sections.images import Crop, ImageSettings

ClipChoice = Literal["first", "consecutive", "sliding", "spread"]

MAX_FPS = 1000


def _ascending(lengths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(lengths)))


class VideoSettings(ImageSettings):
    """A clip's frames are cropped as images are, so this section has the keys of `image` too."""

    crop: Crop = "bucket"
    frames: Annotated[
        tuple[Count, ...], BeforeValidator(as_list), Field(min_length=1), AfterValidator(_ascending)
    ] = (1, 17, 33)
    """A video's clips have the longest of these lengths that the video fills."""
    fps: Annotated[Positive, Field(le=MAX_FPS)] = 16.0
    clips: ClipChoice = "first"
    stride: Count | None = None
    """With `clips: sliding`, a clip starts this many frames after the one before it."""
    count: Count | None = None
    """With `clips: spread`, a video gives up to this many clips."""
    first_frame: bool = False
    """If True, what an image-to-video model takes of each clip's first frame is encoded too."""

    @model_validator(mode="after")
    def _check_clips(self) -> Self:
        if not self.has_buckets:
            raise ValueError(
                f"has `crop: {self.crop}`, but clips need buckets. For square clips, leave `crop` "
                "out and set `max_aspect: 1`."
            )
        for key, choice in {"stride": "sliding", "count": "spread"}.items():
            is_given = getattr(self, key) is not None
            if is_given and self.clips != choice:
                raise ValueError(f"has `{key}`, which is for `clips: {choice}` only.")
            if self.clips == choice and not is_given:
                raise ValueError(f"has `clips: {choice}`, which needs `{key}` too.")
        return self


@contextmanager
def naming_the_section(is_video: bool = True) -> Iterator[None]:
    """Name the keys of `video` in errors, as the checks that images share name those of `image`."""
    try:
        yield
    except RecipeError as error:
        if not is_video:
            raise
        keys = "|".join(VideoSettings.model_fields)
        raise RecipeError(re.sub(rf"\bimage(?=\.({keys})\b)", "video", str(error))) from None
