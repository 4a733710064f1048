"""This module holds what the sample tables say of a dataset's rows, such as keys and crops.

Forked workers share these flat arrays. With Python lists, refcounting would trigger copy-on-write.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import blake2b
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import is_control
from latent_assets.hashing import digest_bytes
from latent_assets.store import Store

# A file name that is not valid UTF-8 gives a key with lone surrogates.
_ERRORS = "surrogatepass"
_HASHED_AT_ONCE = 2**14


class PackedStrings:
    """This list keeps strings as UTF-8, joined in one buffer. `expected` reserves room."""

    def __init__(self, expected: int = 0) -> None:
        self._bounds = np.zeros(expected + 1, np.int64)
        self._joined = bytearray()
        self._count = 0

    def extend(self, strings: Iterable[str]) -> None:
        encoded = [string.encode(errors=_ERRORS) for string in strings]
        ends = np.cumsum(list(map(len, encoded)), dtype=np.int64) + len(self._joined)
        start, self._count = self._count, self._count + len(encoded)
        if self._count >= len(self._bounds):
            self._bounds = np.pad(self._bounds, (0, self._count))
        self._bounds[start + 1 : self._count + 1] = ends
        self._joined += b"".join(encoded)

    def __getitem__(self, row: int) -> bytearray:
        """Return a row's bytes, which `decode` turns back into a string."""
        return self._joined[self._bounds.item(row) : self._bounds.item(row + 1)]

    def take(self, rows: NDArray[np.int64]) -> list[bytearray]:
        bounds = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist(), strict=True)
        return [self._joined[start:stop] for start, stop in bounds]

    def hashes(
        self, rows: NDArray[np.int64], text_of: Callable[[bytearray], bytes] = bytes
    ) -> NDArray[np.uint64]:
        """Return a hash of each row's `text_of`. A split uses it, so it must never change."""
        hashes = np.empty(len(rows), np.uint64)
        for start in range(0, len(rows), _HASHED_AT_ONCE):
            part = slice(start, start + _HASHED_AT_ONCE)
            digests = [
                blake2b(text_of(one), digest_size=8).digest() for one in self.take(rows[part])
            ]
            hashes[part] = np.frombuffer(b"".join(digests), "<u8")
        return hashes

    @cached_property
    def digest(self) -> str:
        return digest_bytes(self._joined)


def decode(string: bytearray) -> str:
    return string.decode(errors=_ERRORS)


class SampleMetadata:
    """The sample tables of all shards are joined here, with one entry for each row of the store."""

    def __init__(self, store: Store, is_audio: bool) -> None:
        self.keys, self.captions = PackedStrings(len(store)), PackedStrings(len(store))
        self.labels = np.empty(len(store), np.int64)
        self.seconds = np.full(len(store) if is_audio else 0, np.nan)
        """A clip's length is NaN if the store has not recorded it."""
        self._further_captions = PackedStrings()
        # These arrays exist only if a table has the list, and have 0 for the rows of other tables.
        optional: dict[str, NDArray[np.int32]] = defaultdict(lambda: np.zeros(len(store), np.int32))
        control_sizes = defaultdict(list)
        crops, start = [_as_crops([])], 0
        for table in store.tables():
            self.keys.extend(table.keys)
            self.captions.extend(caption or "" for caption in table.all_captions)
            self._further_captions.extend(chain.from_iterable(table.further_captions))
            self.labels[start : start + len(table.keys)] = table.labels
            if is_audio:
                self.seconds[start : start + len(table.seconds)] = table.seconds
            lists = {
                "repeats": table.repeats,
                "clip_frames": table.clip_frames,
                "further_captions": list(map(len, table.further_captions)),
            }
            for name, numbers in lists.items():
                if numbers:
                    optional[name][start : start + len(numbers)] = numbers
            crops.append(_as_crops(table.frames))
            for name in filter(is_control, table.view_frames):
                control_sizes[name].append(_as_crops(table.view_frames[name])[:, 2:4].copy())
            start += len(table.keys)
        self.crops = np.concatenate(crops)
        self.has_buckets = len(self.crops) > 0
        self.control_sizes = {name: np.concatenate(sizes) for name, sizes in control_sizes.items()}
        """Each control that has buckets has its rows' heights and widths, by its input's name."""
        self.repeats = optional.get("repeats")
        self.clip_frames = optional.get("clip_frames")
        self._further_caption_starts = None
        if "further_captions" in optional:
            self._further_caption_starts = np.append(0, np.cumsum(optional["further_captions"]))

    @property
    def bucket_sizes(self) -> NDArray[np.int32]:
        return self.crops[:, 2:4]

    @property
    def has_further_captions(self) -> bool:
        return self._further_caption_starts is not None

    def caption_count(self, row: int) -> int:
        """Count a row's captions. A row that has none counts its empty caption."""
        starts = self._further_caption_starts
        return 1 if starts is None else 1 + int(starts[row + 1] - starts[row])

    def caption(self, row: int, number: int) -> str:
        if not number:
            return decode(self.captions[row])
        assert self._further_caption_starts is not None
        return decode(self._further_captions[self._further_caption_starts.item(row) + number - 1])


def _as_crops(boxes: list[list[int]]) -> NDArray[np.int32]:
    """Return the crop boxes as an array (rows, 7).

    A box has the image's height and width, the bucket's, and the top, left and right margins.
    """
    return np.array(boxes, np.int32).reshape(-1, 7)
