"""Each sample's randomness: a function of the seed, the epoch and its key, and of nothing else."""

import hashlib
import math
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

_STATE_WORDS = 4


class Randomness:
    def __init__(self, words: NDArray[np.uint64]) -> None:
        self._words = words
        """For each sample: a generator's state, then a word for each other choice."""

    @classmethod
    def of(cls, seed: int, epoch: int, keys: Iterable[bytes]) -> Self:
        prefix, words = b"%d %d " % (seed, epoch), _STATE_WORDS + 2
        digests = [hashlib.blake2b(prefix + key, digest_size=8 * words).digest() for key in keys]
        return cls(np.frombuffer(b"".join(digests), "<u8").reshape(-1, words))

    def __getitem__(self, samples: slice) -> "Randomness":
        return Randomness(self._words[samples])

    def coins(self) -> NDArray[np.bool_]:
        return (self._words[:, -2] & 1).astype(bool)

    def chances(self) -> NDArray[np.float64]:
        """From 0 up to 1, from bits that `coins` leaves alone."""
        return (self._words[:, -2] >> 11) * 2.0**-53

    def below(self, bounds: NDArray[np.int64]) -> NDArray[np.int64]:
        """A whole number from 0 up to each sample's bound."""
        return (self._words[:, -1] % bounds.astype(np.uint64)).astype(np.int64)

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """(samples, *shape), by Box and Muller's method over the whole batch.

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
            # Signed, because numpy converts those several times faster.
            normal[n] = generator.random_raw(pairs).view(np.int32).reshape(2, pairs)
        radius, angle = np.abs(normal[:, 0]), normal[:, 1] * (math.pi * 2**-31)
        radius += 0.5  # keeps the logarithm finite
        radius *= 2**-31
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        np.multiply(np.cos(angle), radius, out=normal[:, 0])
        np.multiply(np.sin(angle, out=angle), radius, out=normal[:, 1])
        return normal.reshape(len(normal), -1)[:, :size].reshape(-1, *shape)
