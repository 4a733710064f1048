"""What kind of file a checkpoint is, and the names and shapes of its tensors, without torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latent_assets.errors import ModelError
from latent_assets.models.pickles import ZIP_MAGIC, open_pickled

_HEADER_LENGTH_BYTES = 8


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with reading_weights(path), path.open("rb") as file:
        if not is_safetensors(path):
            return {name: tensor.shape for name, tensor in open_pickled(file).tensors.items()}
        length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(length, path.stat().st_size)))
        header.pop("__metadata__", None)
        return {name: tuple(entry["shape"]) for name, entry in header.items()}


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
