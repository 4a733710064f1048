"""From a sample's bytes to its arrays, for each thing that a source can hold."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import UnreadableError
from latent_assets.media import audio, caches
from latent_assets.media.buckets import Buckets, CropBox
from latent_assets.media.crops import CROPS
from latent_assets.media.decoding import decode_image, decoders_in_use
from latent_assets.media.fast_crop import fast_crop
from latent_assets.recipe import CacheFormat, ImageSettings

Arrays = dict[str, NDArray[Any]]
"""The models' input under `INPUT`, and columns that the source already holds under their names."""

INPUT = "input"

_UP_TO = ", seconds up to "
_DECODING_CRITERIA = {"corrected": "corrected", "plain": "plain, compared with corrected"}


class Decoded(NamedTuple):
    arrays: Arrays
    would_differ: str | None = None
    """Under plain decoding, why corrected decoding would give other pixels."""
    frame: CropBox | None = None
    """With buckets."""
    seconds: float | None = None
    """This is the length of a clip."""


class Loader(Protocol):
    """It pickles, so that workers can use it."""

    samples_per_call: ClassVar[int]
    """How many a worker is given at once."""

    @property
    def criteria(self) -> str:
        """Changes whenever a file that was accepted might now be rejected."""

    def accepts_what_passed(self, criteria: str) -> bool:
        return criteria == self.criteria

    def decoders(self) -> str:
        """Changes whenever a file that was rejected might now be accepted."""

    def load(self, *files: bytes) -> Decoded:
        """Raises `UnreadableError` to reject the sample."""


@dataclass(frozen=True)
class ImageLoader(Loader):
    samples_per_call: ClassVar[int] = 16
    settings: ImageSettings

    @property
    def criteria(self) -> str:
        return _DECODING_CRITERIA[self.settings.decode]

    def decoders(self) -> str:
        return decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        size, is_fast = self.settings.size, self.settings.crop == "fast"
        image, would_differ, margins = decode_image(
            *files,
            corrected=self.settings.decode == "corrected",
            side_needed=size if is_fast else None,
        )
        crop = partial(fast_crop, margins=margins) if is_fast else CROPS[self.settings.crop]
        return Decoded({INPUT: crop(image, size)}, would_differ)


@dataclass(frozen=True)
class BucketLoader(Loader):
    samples_per_call: ClassVar[int] = 4  # these crops tend to be large
    decode: str
    buckets: Buckets

    @property
    def criteria(self) -> str:
        """The frames in a sample table depend on the buckets, too."""
        # Released sample tables hold this very text, so it must not follow the names in the code.
        buckets = "Buckets(size={}, step={}, max_aspect={}, enlarges={})".format(*self.buckets)
        return f"{_DECODING_CRITERIA[self.decode]}, {buckets}"

    def decoders(self) -> str:
        return decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        image, would_differ, _ = decode_image(*files, corrected=self.decode == "corrected")
        pixels, frame = self.buckets.crop(image)
        return Decoded({INPUT: pixels}, would_differ, frame)


@dataclass(frozen=True)
class AudioLoader(Loader):
    samples_per_call: ClassVar[int] = 1  # a long clip takes hundreds of megabytes
    target: audio.Target

    @property
    def criteria(self) -> str:
        """The word `measured` makes a run decode the clips of a table that lacks their lengths."""
        rate, channels, hop, max_seconds = self.target
        return f"{rate} Hz, {channels} channels, hop {hop}, measured{_UP_TO}{max_seconds}"

    def accepts_what_passed(self, criteria: str) -> bool:
        """A raised limit concerns only the rejects."""
        others, _, limit = criteria.partition(_UP_TO)
        is_alike = others == self.criteria.partition(_UP_TO)[0]
        return is_alike and float(limit) <= self.target.max_seconds

    def decoders(self) -> str:
        return audio.decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        clip = audio.load_clip(files[0], self.target)
        return Decoded({INPUT: clip}, seconds=clip.shape[1] / self.target.rate)


@dataclass(frozen=True)
class CacheLoader(Loader):
    """Another tool's moments, which must have `shape`. None stands for any length."""

    samples_per_call: ClassVar[int] = 32
    format: CacheFormat
    shape: tuple[int | None, ...]

    @property
    def criteria(self) -> str:
        # Released sample tables hold this very text, so it must not follow the names in the code.
        return f"CacheLoader(format={self.format!r}, shape={self.shape})"

    def decoders(self) -> str:
        return ""

    def load(self, *files: bytes) -> Decoded:
        columns = caches.read_moments(files[0], self.format)
        for moments in columns.values():
            caches.check_shape(moments, self.shape)
        return Decoded(columns)


@dataclass(frozen=True)
class PairLoader(Loader):
    """A REPA dataset's image, which is cropped already, with its moments."""

    samples_per_call: ClassVar[int] = 8
    settings: ImageSettings
    cache: CacheLoader

    @property
    def criteria(self) -> str:
        return f"{self.settings.decode}, {self.settings.size} px, {self.cache.criteria}"

    def decoders(self) -> str:
        return decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        crop, moments = files
        if crop.startswith(np.lib.format.MAGIC_PREFIX):
            pixels, would_differ = caches.read_pixels(crop), None
        else:
            image, would_differ, _ = decode_image(
                crop, corrected=self.settings.decode == "corrected"
            )
            pixels = np.asarray(image)
        height, width = pixels.shape[:2]
        if not height == width == self.settings.size:
            raise UnreadableError(f"not of the size {self.settings.size}: it is {width}x{height}")
        return Decoded({INPUT: pixels, **self.cache.load(moments).arrays}, would_differ)
