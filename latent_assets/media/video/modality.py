"""The video modality cuts videos into clips, and takes each image as a clip of one frame."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import BinaryIO, ClassVar, cast

import numpy as np
from PIL import Image

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError, UnreadableError
from latent_assets.media.contract import INPUT, Clip, ClipLoader, Decoded, View
from latent_assets.media.images.modality import ImageLoader, Images
from latent_assets.media.video.clips import cut_clips
from latent_assets.media.video.containers import MAX_FRAME_PIXELS, demuxer_for, why_no_video
from latent_assets.media.video.packets import MAX_FRAMES, MAX_HOURS
from latent_assets.recipe import Recipe, VideoSettings
from latent_assets.recipe.sections.video import naming_the_section
from latent_assets.sources import VIDEOS, VIDEOS_AND_IMAGES, Listing
from latent_assets.sources.contract import size_problem
from latent_assets.sources.placeholders import START_BYTES

# Raise this version when a change to choosing, decoding or converting frames changes the values.
_CODE_VERSION = 1
# Raise this version when a change accepts more files, so that runs try their rejects again.
_ACCEPTANCE_VERSION = 1
# The extra `mp4` allows earlier releases, whose FFmpeg deinterlaces a first frame otherwise.
_MIN_PYAV = (18, 1, 1)


@dataclass(frozen=True)
class VideoLoader(ClipLoader):
    """This loader gives clips of (frames, height, width, 3) in uint8.

    The settings of `images` are the recipe's `video`, with the defaults of its buckets filled in.
    """

    samples_per_call: ClassVar[int] = 1
    images: ImageLoader

    @property
    def settings(self) -> VideoSettings:
        return cast(VideoSettings, self.images.settings)

    @property
    def criteria(self) -> str:
        video = self.settings
        choice = f"{video.clips} {video.stride or video.count or ''}".strip()
        lengths = " or ".join(map(str, video.frames))
        return f"{self.images.criteria}, clips of {lengths} frames at {video.fps} fps, {choice}"

    def decoders(self) -> str:
        limits = f"{MAX_FRAME_PIXELS} pixels, {MAX_FRAMES} frames and {MAX_HOURS} hours"
        videos = f"PyAV {_pyav_version()}; up to {limits}; version {_ACCEPTANCE_VERSION}"
        return f"{self.images.decoders()}; {videos}"

    def load(self, *files: bytes | Image.Image) -> Decoded:
        """Return the first clip of a video, or an image as a clip of one frame."""
        (file,) = files
        if isinstance(file, Image.Image):
            return self._as_clip(file)
        return next(self.clips(io.BytesIO(file), "")).decoded

    def clips(self, file: BinaryIO, key: str, without_pixels: bool = False) -> Iterator[Clip]:
        start = file.read(START_BYTES)
        if demuxer := demuxer_for(start):
            if lack := _lack_of_pyav():
                raise UnreadableError(f"a video, which {lack}")
            yield from cut_clips(file, demuxer, self.settings, without_pixels)
            return
        if VIDEOS.includes(key):
            raise UnreadableError(why_no_video(start))
        if problem := size_problem(file.seek(0, io.SEEK_END)):
            raise UnreadableError(problem)
        file.seek(0)
        yield Clip(self._as_clip(file.read()), None)

    def _as_clip(self, image: bytes | Image.Image) -> Decoded:
        decoded = self.images.load(image)
        return decoded._replace(arrays={INPUT: decoded.arrays[INPUT][np.newaxis]})


class Videos(Images):
    """Frames are cropped and mirrored as images are, so this modality adds only what time needs."""

    file_types = VIDEOS_AND_IMAGES
    one_sample = "a clip"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.video
        self._fps = recipe.video.fps
        self.pixels_per_sample *= recipe.video.frames[-1]
        self.usual_shapes *= len(recipe.video.frames)

    def loader(self, listing: Listing | None, vae: Conventions) -> VideoLoader:  # type: ignore[override]
        with naming_the_section():
            return VideoLoader(super().loader(listing, vae))

    def views(self, vae: Conventions) -> list[View]:
        """Leave out the choice of clips, since each row's hash has its own start and length."""
        of_time = {"fps": self._fps, "video_code_version": _CODE_VERSION}
        with naming_the_section():
            of_images = super().views(vae)
        return [
            view._replace(
                settings={"video": view.settings["image"] | of_time},
                conventions=view.conventions | Conventions(fps=self._fps),
            )
            for view in of_images
        ]

    def check_source(self, listing: Listing, vae: Conventions) -> None:
        if lack := _lack_of_pyav():
            raise RecipeError(f"`video` {lack}.")


def _lack_of_pyav() -> str | None:
    """Return the end of a message that asks for PyAV, or None if a recent one is installed."""
    version = _pyav_version()
    if tuple(map(int, re.findall(r"\d+", version))) >= _MIN_PYAV:
        return None
    return (
        f"needs PyAV {'.'.join(map(str, _MIN_PYAV))} or later, but PyAV is {version}. "
        "Install the extra latent-assets[video]"
    )


@cache
def _pyav_version() -> str:
    return next((each.version for each in metadata.distributions(name="av")), "absent")
