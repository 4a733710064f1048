"""This module holds the keys, labels, captions and crops that `LatentDataset` gives its items.

Forked workers share these flat arrays. With Python lists, refcounting would trigger copy-on-write.
"""

import numpy as np
from numpy.typing import NDArray

from latent_assets.hashing import digest_bytes
from latent_assets.store import Store

# A file name that is not valid UTF-8 gives a key with lone surrogates.
_ERRORS = "surrogatepass"


class PackedStrings:
    """This list keeps `count` strings as UTF-8, joined in one buffer."""

    def __init__(self, count: int) -> None:
        self._bounds = np.zeros(count + 1, np.int64)
        self._joined = bytearray()

    def append_at(self, start: int, strings: list[str]) -> None:
        """Append strings to the `start` strings that the list has so far."""
        encoded = [string.encode(errors=_ERRORS) for string in strings]
        ends = np.cumsum(list(map(len, encoded)), dtype=np.int64) + len(self._joined)
        self._bounds[start + 1 : start + 1 + len(ends)] = ends
        self._joined += b"".join(encoded)

    def take(self, rows: NDArray[np.int64]) -> list[bytes]:
        """Return these rows as bytes, which `decode` turns back into strings."""
        bounds = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist(), strict=True)
        return [bytes(self._joined[start:stop]) for start, stop in bounds]

    def digest(self) -> str:
        return digest_bytes(self._joined)


def decode(string: bytes) -> str:
    return string.decode(errors=_ERRORS)


class SampleMetadata:
    """The sample tables of all shards are joined here, with one entry for each row of the store."""

    def __init__(self, store: Store) -> None:
        self.keys, self.captions = PackedStrings(len(store)), PackedStrings(len(store))
        self.labels = np.empty(len(store), np.int64)
        is_audio = store.moments_column.sequence_axis is not None
        self.seconds = np.full(len(store) if is_audio else 0, np.nan)
        """A clip's length is NaN if the store has not recorded it."""
        crops, start = [np.empty((0, 7), np.int32)], 0
        for table in store.tables():
            self.keys.append_at(start, table.keys)
            self.captions.append_at(start, [caption or "" for caption in table.all_captions])
            self.labels[start : start + len(table.keys)] = table.labels
            self.seconds[start : start + len(table.seconds)] = table.seconds
            crops.append(np.array(table.frames, np.int32).reshape(-1, 7))
            start += len(table.keys)
        # Each row has the image's height and width, the bucket's, and margins: top, left and right.
        self._crops = np.concatenate(crops)
        self.bucket_sizes = self._crops[:, 2:4]
        self.has_buckets = len(self._crops) > 0

    def spans_several_buckets(self, rows: NDArray[np.int64]) -> bool:
        sizes = self.bucket_sizes
        return self.has_buckets and bool((sizes[rows] != sizes[rows[:1]]).any())

    def crop_conditioning(
        self, rows: NDArray[np.int64], flipped: NDArray[np.bool_]
    ) -> dict[str, NDArray[np.int64]]:
        """Return the three fields of shape (N, 2) that tell SDXL how each image was cropped."""
        crops = self._crops[rows].astype(np.int64)
        top, left, right = crops[:, 4:].T
        return {
            "original_size": crops[:, :2].copy(),
            "crop_top_left": np.stack([top, np.where(flipped, right, left)], axis=1),
            "target_size": crops[:, 2:4].copy(),
        }
