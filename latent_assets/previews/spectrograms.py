"""Sound as a picture."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_WINDOW, _STEP = 1024, 512
_BANDS = 96
_DECIBELS = 80


def spectrogram(clip: NDArray[Any]) -> NDArray[Any]:
    """(channels, samples) to (bands, time), high bands first. 1 is full scale, and 0 is -80 dB."""
    padded = np.pad(clip, [(0, 0), (0, max(_WINDOW - clip.shape[1], 0))])
    frames = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_STEP] * np.hanning(_WINDOW)
    power = (np.abs(np.fft.rfft(frames)) * 4 / _WINDOW) ** 2
    # One bin wide at first, and then ever wider.
    bands = np.arange(_BANDS)
    starts = np.maximum((bands / _BANDS) ** 2 * power.shape[-1], bands).astype(int)
    decibels = 10 * np.log10(np.add.reduceat(power.mean(0), starts, axis=1) + 1e-20)
    return np.asarray((1 + decibels / _DECIBELS).clip(0, 1).T[::-1])
