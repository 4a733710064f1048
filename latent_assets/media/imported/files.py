"""This module reads the files of other tools' caches, and never runs pickled code."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import UnreadableError
from latent_assets.posterior import LOG_VARIANCE_RANGE
from latent_assets.recipe import CacheFormat

Moments = dict[str, NDArray[np.float32]]

FROZEN = (
    "frozen samples, not moments: each is one draw of noise, "
    "from which the mean and the variance cannot be recovered"
)


class PickleError(UnreadableError):
    """The file could run code if it were opened."""


def read_moments(data: bytes, cache_format: CacheFormat) -> Moments:
    """Return the means and then the log-variances, under the name of their column."""
    columns = _read_npz(data) if cache_format == "npz" else {"moments": _read_npy(data)}
    if cache_format in ("repa", "edm2"):
        _turn_std_into_log_variance(columns["moments"])
    if not all(np.isfinite(moments).all() for moments in columns.values()):
        raise UnreadableError("it holds NaN or infinity")
    return columns


def stored_shape(data: bytes, cache_format: CacheFormat) -> tuple[int, ...]:
    """Return the shape of a file's array, whatever its values."""
    return (_read_npz(data)["moments"] if cache_format == "npz" else _read_npy(data)).shape


def check_shape(moments: NDArray[Any], expected: tuple[int | None, ...]) -> None:
    fits = moments.ndim == len(expected) and all(
        found == (wanted or found) > 0
        for found, wanted in zip(moments.shape, expected, strict=True)
    )
    if not fits:
        wanted = ", ".join(str(length or "any") for length in expected)
        raise UnreadableError(f"not of the shape ({wanted}): it is {moments.shape}")


def read_pixels(data: bytes) -> NDArray[np.uint8]:
    """Read an image that is kept as an array of (3, H, W), and return it as (H, W, 3)."""
    with _naming_damage():
        pixels: NDArray[Any] = np.lib.format.read_array(io.BytesIO(data))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or len(pixels) != 3:
        raise UnreadableError(f"no 8-bit image of 3 channels: it is {pixels.dtype} {pixels.shape}")
    return pixels.transpose(1, 2, 0)


def _turn_std_into_log_variance(moments: NDArray[np.float32]) -> None:
    std = moments[len(moments) // 2 :]
    if (std < 0).any():
        raise UnreadableError("its second half has negative values, so it is no standard deviation")
    # Clamp the std, since one that has underflowed to 0 has no logarithm.
    std[...] = 2 * np.log(np.maximum(std, np.exp(LOG_VARIANCE_RANGE[0] / 2)), dtype=np.float64)


def _read_npy(data: bytes) -> NDArray[np.float32]:
    with _naming_damage():
        return _as_floats(np.lib.format.read_array(io.BytesIO(data)))


def _read_npz(data: bytes) -> Moments:
    with _naming_damage(), np.lib.npyio.NpzFile(io.BytesIO(data)) as arrays:
        if missing := [name for name in ("moments", "moments_flip") if name not in arrays]:
            raise UnreadableError(f"it has no array named {missing[0]}")
        return {name: _as_floats(arrays[name]) for name in ("moments", "moments_flip")}


def _as_floats(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype.kind != "f" or array.ndim < 2:
        raise UnreadableError(f"no moments: it is {array.dtype} {array.shape}")
    without_batch = array[0] if array.ndim > 2 and len(array) == 1 else array
    return np.array(without_batch, np.float32)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise
    except Exception as error:  # numpy raises many types on a damaged header, even MemoryError.
        if "allow_pickle" in str(error):
            raise PickleError("a pickle, which is not opened") from None
        raise UnreadableError(f"the file is cut short or damaged: {error}") from None
