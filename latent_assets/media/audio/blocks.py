"""Both audio decoders yield a clip block by block, in the format that this module defines."""

from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Blocks = Generator[tuple[int, NDArray[np.float32]], None, None]
"""Each block is the sampling rate, and an array of (channels, time) with full scale at 1."""


def to_unit_scale(samples: NDArray[Any]) -> NDArray[np.float32]:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    full_scale = 2 ** (8 * samples.itemsize - 1)
    silence = full_scale if samples.dtype.kind == "u" else 0
    return np.asarray((samples.astype(np.float64) - silence) / full_scale, np.float32)
