"""This module derives each item's noise and other random choices from the seed, epoch and key.

A resumed run must get the values that it would have got before, so none of them may ever change.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_STATE_WORDS = 4
_QUANTILES = _OFFSETS = 2**16


class Draws(NamedTuple):
    """A `LatentLoader` passes these values to a dataset to seed the noise of the requested rows."""

    seed: int
    epoch: int
    numbers: NDArray[np.int64]
    """These numbers tell an epoch's draws of one key apart. Each row has one, or all share one."""


CURRENT_DRAWS: ContextVar[Draws | None] = ContextVar("draws", default=None)
"""A loader's draws reach the dataset through this variable, even inside a user's own wrapper."""


def randomness_for(
    seeds_and_epochs: Sequence[tuple[int, int]], keys: Sequence[bytes | bytearray]
) -> "Randomness":
    """Return the rows' randomness. A loader's epoch takes the place of each row's own."""
    rows = zip(seeds_and_epochs, keys, strict=True)
    if (draws := CURRENT_DRAWS.get()) is None:
        return Randomness.of(b"%d %d " % (seed, epoch) + key for (seed, epoch), key in rows)
    numbers = np.broadcast_to(draws.numbers, len(keys)).tolist()
    return LoaderRandomness.of(
        b"%d %d %d %d " % (seed, draws.epoch, draws.seed, number) + key
        for ((seed, _), key), number in zip(rows, numbers, strict=True)
    )


class Randomness:
    """Each method gives one random result for each sample of a batch, and always the same one."""

    def __init__(self, words: NDArray[np.uint64]) -> None:
        # A sample's last two words feed `coins`, `uniform` and `integers`. The rest seed its noise.
        self._words = words

    @classmethod
    def of(cls, names: Iterable[bytes]) -> Self:
        """Derive each sample's randomness from a name that has its seeds, its epoch and its key."""
        words = _STATE_WORDS + 2
        digests = [hashlib.blake2b(name, digest_size=8 * words).digest() for name in names]
        return cls(np.frombuffer(b"".join(digests), "<u8").reshape(-1, words))

    def __getitem__(self, samples: slice) -> Self:
        return type(self)(self._words[samples])

    def for_purpose(self, purpose: str) -> Self:
        """Return randomness for the same samples, independent of this and of other purposes."""
        return self.of(words.tobytes() + purpose.encode() for words in self._words)

    def coins(self) -> NDArray[np.bool_]:
        return (self._words[:, -2] & 1).astype(bool)

    def uniform(self) -> NDArray[np.float64]:
        """Return numbers from 0 up to 1, made from bits that `coins` leaves alone."""
        return (self._words[:, -2] >> 11) * 2.0**-53

    def integers(self, stop: int) -> NDArray[np.uint64]:
        """Return whole numbers from 0 to `stop - 1`."""
        return self._words[:, -1] % np.uint64(stop)

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Return standard normal values of shape (samples, *shape), by Box and Muller's method.

        Seeding a `Generator` for each sample and calling its `standard_normal` takes four times
        as long, which is more than all the rest of a batch.
        """
        size = math.prod(shape)
        pairs = -(-size // 2)
        generator = np.random.SFC64(0)
        state = generator.state
        normal = np.empty((len(self._words), 2, pairs), np.float32)
        for n, words in enumerate(self._words[:, :_STATE_WORDS].tolist()):
            state["state"]["state"] = words
            generator.state = state
            # numpy converts signed integers to floats several times faster than unsigned ones.
            normal[n] = generator.random_raw(pairs).view(np.int32).reshape(2, pairs)
        radius, angle = np.abs(normal[:, 0]), normal[:, 1] * (math.pi * 2**-31)
        radius += 0.5  # The offset keeps the logarithm finite.
        radius *= 2**-31
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        np.multiply(np.cos(angle), radius, out=normal[:, 0])
        np.multiply(np.sin(angle, out=angle), radius, out=normal[:, 1])
        return normal.reshape(len(normal), -1)[:, :size].reshape(-1, *shape)


class LoaderRandomness(Randomness):
    """`LatentLoader` uses this faster noise. Other loaders keep the original, for compatibility."""

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Return (samples, *shape) values, each one of the normal distribution's 65,536 quantiles.

        The quantiles are chosen by tabulation hashing: each sample has a window into each of four
        fixed streams of random numbers, and the windows are combined by exclusive or. That takes
        under half the time of Box and Muller's method. The values reach 4.3 standard deviations,
        and their variance is 0.99998.
        """
        size = math.prod(shape)
        windows = _windows(size)
        offsets = self._words.view("<u2")
        choices = windows[0, offsets[:, 0]]
        for stream in range(1, len(windows)):
            choices ^= windows[stream, offsets[:, stream]]
        # No index can wrap, but this mode is the fastest.
        normal: NDArray[np.float32] = _normal_quantiles().take(choices, mode="wrap")
        return normal.reshape(-1, *shape)


@lru_cache(maxsize=256)
def _windows(size: int) -> NDArray[np.uint16]:
    """Return a view (stream, offset, size) of the streams, which has every window of this size."""
    return sliding_window_view(_streams(_OFFSETS + 2 ** size.bit_length()), size, axis=1)


@cache
def _streams(length: int) -> NDArray[np.uint16]:
    """Return four rows of random numbers. A longer row begins with the shorter one."""
    return np.random.PCG64(0).random_raw(length).view(np.uint16).reshape(length, 4).T.copy()


@cache
def _normal_quantiles() -> NDArray[np.float32]:
    shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return np.fromiter(map(NormalDist().inv_cdf, shares.tolist()), np.float32)
