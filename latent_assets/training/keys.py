"""A store's keys in two flat arrays, which forked workers share. They would each copy a list."""

import numpy as np
from numpy.typing import NDArray

from latent_assets.hashing import digest_bytes
from latent_assets.store import Store

_ERRORS = "surrogatepass"


class KeysAndLabels:
    def __init__(self, store: Store) -> None:
        self.labels = np.empty(len(store), np.int64)
        self._bounds = np.zeros(len(store) + 1, np.int64)
        parts, start = [], 0
        for table in store.tables():
            stop = start + len(table.keys)
            keys = [key.encode(errors=_ERRORS) for key in table.keys]
            self.labels[start:stop] = table.labels
            self._bounds[start + 1 : stop + 1] = list(map(len, keys))
            parts.append(b"".join(keys))
            start = stop
        self._joined = b"".join(parts)
        np.cumsum(self._bounds, out=self._bounds)

    def encoded(self, rows: NDArray[np.int64]) -> list[bytes]:
        bounds = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist(), strict=True)
        return [self._joined[start:stop] for start, stop in bounds]

    def digest(self) -> str:
        """Of the keys, in order."""
        return digest_bytes(self._joined)


def decoded(key: bytes) -> str:
    return key.decode(errors=_ERRORS)
