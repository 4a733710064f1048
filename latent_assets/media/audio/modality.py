"""The audio modality decodes each clip whole, and shows it in previews as a spectrogram."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from latent_assets.conventions import Conventions
from latent_assets.media.audio.clips import Target, decoders_in_use, load_clip
from latent_assets.media.contract import INPUT, Arrays, Decoded, Display, Loader, Modality, View
from latent_assets.recipe import Recipe
from latent_assets.sources import AUDIO, Listing

# Raise this version when a change to decoding or resampling changes the values.
_CODE_VERSION = 1
_UP_TO = ", seconds up to "
_SECONDS_SHOWN = 3
_WINDOW, _WINDOW_STEP = 1024, 512
_BANDS = 96
_DECIBELS = 80


@dataclass(frozen=True)
class AudioLoader(Loader):
    """This loader gives a waveform of (channels, time) in float32, at the model's rate."""

    samples_per_call: ClassVar[int] = 1  # A long clip takes hundreds of megabytes.
    target: Target

    @property
    def criteria(self) -> str:
        # The word `measured` invalidates older sample tables, which lack the clips' lengths.
        rate, channels, hop, max_seconds = self.target
        return f"{rate} Hz, {channels} channels, hop {hop}, measured{_UP_TO}{max_seconds}"

    def accepts_what_passed(self, criteria: str) -> bool:
        """Accept a lower `max_seconds` too, since a clip that passed it passes a higher one."""
        others, _, limit = criteria.partition(_UP_TO)
        is_alike = others == self.criteria.partition(_UP_TO)[0]
        return is_alike and float(limit) <= self.target.max_seconds

    def decoders(self) -> str:
        return decoders_in_use()

    def load(self, *files: bytes) -> Decoded:
        return Decoded({INPUT: load_clip(files[0], self.target)})

    def clip_seconds(self, arrays: Arrays) -> float:
        return int(arrays[INPUT].shape[1]) / self.target.rate


class Audio(Modality):
    file_types = AUDIO
    one_sample = "a clip"
    image_size = None
    pixels_per_sample = 512**2  # The VAE encodes a clip one window at a time.

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.audio
        self._max_seconds = recipe.audio.max_seconds

    def loader(self, listing: Listing | None, vae: Conventions) -> AudioLoader:
        rate, channels, hop = vae["sampling_rate"], vae["audio_channels"], vae["downsampling"]
        return AudioLoader(Target(rate, channels, hop, self._max_seconds))

    def views(self, vae: Conventions) -> list[View]:
        return [View("", {"audio": {"code_version": _CODE_VERSION}}, {})]

    def display(self, vae: Conventions) -> Display:
        hop = vae["downsampling"]
        steps = math.ceil(_SECONDS_SHOWN * vae["sampling_rate"] / hop)

        def draw(clip: NDArray[Any]) -> NDArray[Any]:
            return spectrogram(clip[:, : min(clip.shape[1] // hop, steps) * hop])

        return Display(draw, draw, steps)

    def latent_steps(self, arrays: Arrays, vae: Conventions) -> int:
        return int(arrays[INPUT].shape[-1]) // vae["downsampling"]


def spectrogram(clip: NDArray[Any]) -> NDArray[Any]:
    """Turn (channels, time) into (bands, time), high bands first. 1 is full scale, 0 is -80 dB."""
    padded = np.pad(clip, [(0, 0), (0, max(_WINDOW - clip.shape[1], 0))])
    frames = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_WINDOW_STEP] * np.hanning(_WINDOW)
    power = (np.abs(np.fft.rfft(frames)) * 4 / _WINDOW) ** 2
    # The lowest bands are one bin wide, and the higher ones grow ever wider.
    bands = np.arange(_BANDS)
    starts = np.maximum((bands / _BANDS) ** 2 * power.shape[-1], bands).astype(int)
    decibels = 10 * np.log10(np.add.reduceat(power.mean(0), starts, axis=1) + 1e-20)
    return np.asarray((1 + decibels / _DECIBELS).clip(0, 1).T[::-1])
