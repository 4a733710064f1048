"""The names and shapes of a checkpoint's tensors, read without torch and without running code."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from latent_assets.errors import ModelError
from latent_assets.models.keys import flatten
from latent_assets.models.pickles import inert_unpickler

Shape = tuple[int, ...]

_HEADER_LENGTH_BYTES = 8
# Before torch 1.6, a file was a run of pickles: a magic number, a version, a platform, the content.
_PICKLES_BEFORE_CONTENT = 3


class _Tensor(NamedTuple):
    shape: Shape


def tensor_shapes(path: Path) -> dict[str, Shape]:
    with reading_weights(path), path.open("rb") as file:
        if is_safetensors(path):
            length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(min(length, path.stat().st_size)))
            header.pop("__metadata__", None)
            return {name: tuple(entry["shape"]) for name, entry in header.items()}
        leaves = flatten(_unpickle_shapes(file))
        return {name: leaf.shape for name, leaf in leaves if isinstance(leaf, _Tensor)}


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_HEADER_LENGTH_BYTES + 1)
    return start.endswith(b"{") and not start.startswith(b"PK\3\4")


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    try:
        _refuse_other_files(path)
        yield
    except Exception as error:  # each format has error types of its own
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot read {path} as weights ({cause}). Fetch it again.") from error


def _refuse_other_files(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith((b"<!doctype", b"<html")):
        raise ValueError("it is a web page")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer")
    # torch would hand such a file to its TorchScript interpreter.
    if not is_safetensors(path) and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")


def _unpickle_shapes(file: IO[bytes]) -> object:
    def load(stream: IO[bytes]) -> object:
        unpickler = inert_unpickler(lambda _, __, shape, *___: _Tensor(tuple(shape)))(stream)
        unpickler.persistent_load = lambda _: None  # type: ignore[method-assign]
        return unpickler.load()

    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return load(archive.open(name))
    file.seek(0)
    for _ in range(_PICKLES_BEFORE_CONTENT):
        load(file)
    return load(file)
