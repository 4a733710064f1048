"""This module reads a checkpoint's metadata, shapes and small tensors, without torch.

It also maps the names in a checkpoint to those of the module that takes the weights.
"""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ModelError
from latent_assets.models.memory import first_line
from latent_assets.models.pickles import ZIP_MAGIC, open_pickled
from latent_assets.recipe.user_files import parse_json

_HEADER_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
}


class KeyMap(NamedTuple):
    prefixes: Sequence[str] = ("",)
    """The model lies below the first of these prefixes that is followed by `marker`."""
    marker: str = ""
    wanted: str = ""
    """Below the prefix, only the names that start with this pattern are kept."""
    renames: Sequence[tuple[str, str]] = ()
    """Each (pattern, replacement) is applied in turn."""

    def resolve(self, names: Collection[str]) -> dict[str, str]:
        """Return the module's name for each wanted name in the file."""
        prefix = self.prefix_in(names)
        below = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        kept = {name: short for name, short in below.items() if re.match(self.wanted, short)}
        for pattern, replacement in self.renames:
            kept = {name: re.sub(pattern, replacement, short) for name, short in kept.items()}
        return kept

    def prefix_in(self, names: Collection[str]) -> str:
        found = (p for p in self.prefixes if any(n.startswith(p + self.marker) for n in names))
        return next(found, "")


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with reading_weights(path), path.open("rb") as file:
        if not is_safetensors(path):
            return {name: tensor.shape for name, tensor in open_pickled(file)[0].items()}
        entries = _header(file).items()
        return {name: tuple(entry["shape"]) for name, entry in entries if name != _METADATA}


def read_vector(paths: Sequence[Path], name: str) -> NDArray[np.float64]:
    """Return the values of a small tensor, flattened."""
    for path in paths:
        if name in tensor_shapes(path):
            read = _from_safetensors if is_safetensors(path) else _from_pickle
            with reading_weights(path), path.open("rb") as file:
                return read(file, name).astype(np.float64).ravel()
    raise ModelError(f"{paths[0]} lacks the tensor {name}. Fetch it again.")


def read_metadata(path: Path) -> dict[str, str]:
    """Return the texts in a safetensors file's header. Other files have none."""
    with reading_weights(path), path.open("rb") as file:
        return dict(_header(file).get(_METADATA) or {}) if is_safetensors(path) else {}


def _from_safetensors(file: IO[bytes], name: str) -> NDArray[Any]:
    entry = _header(file)[name]
    start, stop = entry["data_offsets"]
    file.seek(start, os.SEEK_CUR)
    return _numbers(file.read(stop - start), _TORCH_NAMES.get(entry["dtype"]), name)


def _from_pickle(file: IO[bytes], name: str) -> NDArray[Any]:
    tensors, read_storage = open_pickled(file)
    tensor = tensors[name]
    storage = _numbers(read_storage(tensor.storage), tensor.element.name, name)
    places = np.indices(tensor.shape).reshape(len(tensor.shape), math.prod(tensor.shape))
    return np.asarray(storage[tensor.offset + np.array(tensor.strides, int) @ places])


def _numbers(data: bytes, torch_type: str | None, name: str) -> NDArray[Any]:
    if torch_type is None:
        raise ValueError(f"{name} is of a type that is not supported")
    if torch_type == "bfloat16":  # A bfloat16 is the upper half of a float32.
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, torch_type)


def _header(file: IO[bytes]) -> dict[str, Any]:
    """Parse a safetensors header here, as that library cannot read bfloat16 without torch."""
    length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
    header: dict[str, Any] = parse_json(file.read(min(length, os.fstat(file.fileno()).st_size)))
    return header


def is_safetensors(path: Path) -> bool:
    start = _start(path)
    return start[_HEADER_LENGTH_BYTES:].startswith(b"{") and not start.startswith(ZIP_MAGIC)


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    """Turn any failure to read this file into a ModelError that names the likely cause."""
    try:
        start = _start(path).lstrip().lower()
        if start.startswith((b"<!doctype", b"<html")):
            raise ValueError("it is a web page")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer")
        yield
    except Exception as error:  # Each format has error types of its own.
        cause = first_line(error)
        raise ModelError(
            f"cannot read {path} as weights ({cause}). Fetch it again, as safetensors if you can."
        ) from error


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
