"""What kind of file a checkpoint is, and the names and shapes of its tensors, without torch."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ModelError
from latent_assets.models.pickles import ZIP_MAGIC, open_pickled

_HEADER_LENGTH_BYTES = 8
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with reading_weights(path), path.open("rb") as file:
        if not is_safetensors(path):
            return {name: tensor.shape for name, tensor in open_pickled(file).tensors.items()}
        return {name: tuple(entry["shape"]) for name, entry in _header(file).items()}


def read_vector(paths: Sequence[Path], name: str) -> NDArray[np.float64]:
    """A small tensor of floats, from safetensors."""
    for path in paths:
        with reading_weights(path), path.open("rb") as file:
            if not (is_safetensors(path) and (entry := _header(file).get(name))):
                continue
            start, stop = entry["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            values = np.frombuffer(file.read(stop - start), _FLOATS[entry["dtype"]])
            if entry["dtype"] == "BF16":  # the upper half of a float32
                values = (values.astype("<u4") << 16).view("<f4")
            return values.astype(np.float64)
    raise ModelError(f"{paths[0]} is no safetensors file with the tensor {name}. Fetch it again.")


def _header(file: IO[bytes]) -> dict[str, Any]:
    """It leaves the file at the first tensor."""
    length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
    header: dict[str, Any] = json.loads(file.read(min(length, os.fstat(file.fileno()).st_size)))
    header.pop("__metadata__", None)
    return header


def is_safetensors(path: Path) -> bool:
    start = _start(path)
    return start[_HEADER_LENGTH_BYTES:].startswith(b"{") and not start.startswith(ZIP_MAGIC)


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    try:
        start = _start(path).lstrip().lower()
        if start.startswith((b"<!doctype", b"<html")):
            raise ValueError("it is a web page")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer")
        yield
    except Exception as error:  # each format has error types of its own
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"cannot read {path} as weights ({cause}). Fetch it again, as safetensors if you can."
        ) from error


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
