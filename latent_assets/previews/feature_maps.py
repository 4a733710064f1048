"""Patch tokens as colours."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DIRECTIONS_TRIED = 12
_ITERATIONS = 6


def pca_map(features: NDArray[Any]) -> NDArray[np.uint8]:
    """One image's (tokens, channels) to (side, side, 3): their first three principal components.

    Components that images shared would mostly tell them apart, and leave each in one colour.
    """
    tokens = features.astype(np.float32)
    tokens -= tokens.mean(0)
    # A full decomposition would take a second for a large image.
    basis = np.random.default_rng(0).standard_normal((tokens.shape[1], _DIRECTIONS_TRIED), "f4")
    for _ in range(_ITERATIONS):
        basis, _ = np.linalg.qr(tokens.T @ (tokens @ basis))
    scores = np.linalg.svd(tokens @ basis, full_matrices=False).U[:, :3]
    scores = np.pad(scores, [(0, 0), (0, 3 - scores.shape[1])])
    low, high = np.percentile(scores, [1, 99], axis=0)
    colours = ((scores - low) / np.maximum(high - low, 1e-12)).clip(0, 1) * 255
    side = math.isqrt(len(colours))
    return np.asarray(colours[: side * side].round(), np.uint8).reshape(side, side, 3)
