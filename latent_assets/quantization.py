"""int8 features. Each token is C levels from -127 to 127, then the four bytes of a float32 scale.

A value is its level times its token's scale. Kept together, a row is one chunk and one read.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

DTYPE = "int8"
TOP_LEVEL = 127
SCALE_BYTES = 4


def split(packed: NDArray[np.int8]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The levels (..., C) and the scales (..., 1)."""
    return packed[..., :-SCALE_BYTES], packed[..., -SCALE_BYTES:].copy().view("<f4")


def as_values(stored: NDArray[Any]) -> NDArray[Any]:
    """Stored rows as the floats that they stand for: float32 if they are int8."""
    if stored.dtype != DTYPE:
        return stored
    levels, scales = split(stored)
    return levels * scales
