"""This module turns what a caller gives to `Codec.encode` into the arrays that the VAE takes.

Waveforms and lists of frames are first wrapped in lossless files. So every sample goes through the
loader that a run uses, and gets the same checks and the same values.
"""

import io
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latent_assets.conventions import Conventions
from latent_assets.errors import UnreadableError, abridge, get_logger
from latent_assets.media import INPUT, modality_of
from latent_assets.media.contract import ClipLoader
from latent_assets.media.images.corrections import as_viewed
from latent_assets.recipe import Recipe
from latent_assets.recipe.user_files import open_file
from latent_assets.store import clip_key, file_of

logger = get_logger(__name__)

Sample = Image.Image | str | os.PathLike[str] | bytes | NDArray[Any] | Sequence[Image.Image]


class SampleReader:
    """A reader prepares samples as this recipe does, for the VAE that has these conventions."""

    def __init__(self, recipe: Recipe, conventions: Conventions) -> None:
        self._recipe, self._conventions = recipe, conventions
        self._loader = modality_of(recipe).loader(None, conventions)

    def load(self, sample: Sample, name: str) -> NDArray[Any]:
        """Decode and crop a sample. Errors call it by `name`."""
        try:
            if self._recipe.video and not isinstance(sample, Image.Image):
                return self._load_clip(sample, name)
            return self._load_file(sample, name)
        except UnreadableError as error:
            raise UnreadableError(f"{name} cannot be encoded: {error}.") from None

    def _load_file(self, sample: Sample, name: str) -> NDArray[Any]:
        if isinstance(sample, str | os.PathLike):
            with open_file(Path(sample).expanduser()) as file:
                sample = file.read()
        elif isinstance(sample, np.ndarray) and self._recipe.audio:
            sample = self._as_wav(sample, name)
        if not isinstance(sample, bytes if self._recipe.audio else (bytes, Image.Image)):
            expected = "a waveform in numpy" if self._recipe.audio else "a PIL image"
            raise TypeError(
                f"{name} is of the type {type(sample).__name__}. Give {expected}, a path or bytes."
            )
        return self._loader.load(cast(Any, sample)).arrays[INPUT]

    def _load_clip(self, sample: Sample, name: str) -> NDArray[Any]:
        """Return one clip of a video. A file is opened and not read, since it may be hours long."""
        assert self._recipe.video
        if isinstance(sample, bytes):
            return self._clip_in(io.BytesIO(sample), "", "")
        if isinstance(sample, str | os.PathLike):
            key = os.path.expanduser(sample)
            path = key if os.path.exists(key) else file_of(key)
            with open_file(Path(path)) as file:
                return self._clip_in(cast(BinaryIO, file), path, key)
        frames = _as_frames(sample, name)
        clip = self._clip_in(_as_video(frames, self._recipe.video.fps), "", "")
        if len(clip) < len(frames):
            logger.warning(
                "%s has %d frames, but the store's clips have %s. Only the first %d are encoded.",
                *(name, len(frames), " or ".join(map(str, self._recipe.video.frames)), len(clip)),
            )
        return clip

    def _clip_in(self, file: BinaryIO, path: str, key: str) -> NDArray[Any]:
        """Return the file's clip that has this key, or its first clip if the key is its path."""
        assert isinstance(self._loader, ClipLoader)
        starts = []
        for clip in self._loader.clips(file, path):
            if key in (path, clip_key(path, clip.start or 0)):
                return clip.decoded.arrays[INPUT]
            starts.append(str(clip.start or 0))
        raise UnreadableError(f"the store's clips of that file start at {abridge(starts)}")

    def _as_wav(self, waveform: NDArray[Any], name: str) -> bytes:
        """Wrap a waveform in a lossless file, so that it gets the loader's checks and channels."""
        import soundfile

        conventions = self._conventions
        has_channels_first = waveform.ndim == 2 and len(waveform) in (1, 2)
        if waveform.dtype.kind != "f" or not (has_channels_first or waveform.ndim == 1):
            raise ValueError(
                f"{name} is {waveform.dtype} {waveform.shape}, but a waveform is floats "
                f"(channels, time) at {conventions['sampling_rate']} Hz, in mono or stereo."
            )
        file, frames = io.BytesIO(), waveform.T.astype(np.float32)
        soundfile.write(file, frames, conventions["sampling_rate"], "FLOAT", format="WAV")
        return file.getvalue()


def _as_frames(sample: object, name: str) -> list[NDArray[np.uint8]]:
    """Check a clip that is given as its frames, and return each as (height, width, 3)."""
    frames = []
    if isinstance(sample, Sequence | np.ndarray) and getattr(sample, "ndim", 4) == 4:
        for frame in sample:
            is_image = isinstance(frame, Image.Image)
            frames.append(np.asarray(as_viewed(frame) if is_image else frame))
    are_rgb = all(each.dtype == np.uint8 and each.shape[2:] == (3,) for each in frames)
    if not (frames and frames[0].size and are_rgb):
        raise TypeError(
            f"{name} is not a clip. Give a path, bytes, a PIL image, a list of PIL images, or "
            "(frames, height, width, 3) in uint8."
        )
    if len(sizes := dict.fromkeys(f"{each.shape[1]}x{each.shape[0]}" for each in frames)) > 1:
        raise ValueError(
            f"the frames of {name} have the sizes {abridge(sizes)}. Give them one size."
        )
    return frames


def _as_video(frames: Sequence[NDArray[np.uint8]], fps: float) -> BinaryIO:
    """Wrap frames in a lossless file, so that they get the loader's length, bucket and resizing."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        track = container.add_stream("ffv1", Fraction(fps).limit_denominator(10_000))
        track.height, track.width, track.pix_fmt = *frames[0].shape[:2], "bgr0"
        for frame in frames:
            pixels = np.ascontiguousarray(frame)
            container.mux(track.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(track.encode())
    file.seek(0)
    return file
