"""This module writes safetensors files for the writers, one row at a time.

The safetensors library wants a whole file in memory, needs torch for bfloat16, and orders its
metadata at random. A file is only a JSON header and then the raw tensors.
"""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.formats.values import BFLOAT16

Tensors = dict[str, NDArray[Any]]

_TYPE_NAMES: dict[np.dtype[Any], str] = {
    np.dtype("<i8"): "I64",
    np.dtype("<f4"): "F32",
    np.dtype("<f2"): "F16",
    BFLOAT16: "BF16",
    np.dtype("u1"): "U8",
}


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class TensorFile:
    """A tensor file starts with its header, and each tensor is then filled along its first axis.

    Tensors of wider types should come first in `layouts`, which keeps all of them aligned.
    """

    def __init__(
        self, file: IO[bytes], layouts: Mapping[str, Layout], metadata: Mapping[str, str]
    ) -> None:
        entries, starts, end = {}, {}, 0
        for name, (dtype, shape) in layouts.items():
            starts[name], end = end, end + dtype.itemsize * math.prod(shape)
            entries[name] = {
                "dtype": _TYPE_NAMES[dtype],
                "shape": list(shape),
                "data_offsets": [starts[name], end],
            }
        header = json.dumps({"__metadata__": metadata, **entries}).encode()
        header += b" " * (-len(header) % 8)
        file.write(len(header).to_bytes(8, "little") + header)
        self._file, self._position = file, 8 + len(header)
        self._next_offsets = {name: self._position + start for name, start in starts.items()}

    def append(self, tensors: Tensors) -> None:
        for name, values in tensors.items():
            if self._position != self._next_offsets[name]:
                self._file.seek(self._next_offsets[name])
            self._file.write(np.ascontiguousarray(values).data)
            self._next_offsets[name] += values.nbytes
            self._position = self._next_offsets[name]


def write_tensors(file: IO[bytes], tensors: Tensors, metadata: Mapping[str, str]) -> None:
    layouts = {name: Layout(values.dtype, values.shape) for name, values in tensors.items()}
    TensorFile(file, layouts, metadata).append(tensors)


def write_stacked(
    file: IO[bytes], rows: Iterable[Tensors], count: int, metadata: Mapping[str, str]
) -> None:
    """Write `count` rows, whose tensors are alike in type and shape, along a new first axis."""
    remaining = iter(rows)
    first = next(remaining)
    layouts = {name: Layout(values.dtype, (count, *values.shape)) for name, values in first.items()}
    stacked = TensorFile(file, layouts, metadata)
    for tensors in chain([first], remaining):
        stacked.append(tensors)
