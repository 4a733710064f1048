"""The names and shapes of a checkpoint's tensors, read without torch and without running code."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from latent_assets.errors import ModelError
from latent_assets.models.keys import flatten

Shape = tuple[int, ...]

_HEADER_LENGTH_BYTES = 8
# Before torch 1.6, a file was a run of pickles: a magic number, a version, a platform, the content.
_PICKLES_BEFORE_CONTENT = 3


class Inert:
    """Stands in for whatever else a training run pickled: its arguments, callbacks and so on."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Tensor(NamedTuple):
    shape: Shape


class _ShapeUnpickler(pickle.Unpickler):
    """It imports nothing, so the pickle can call only what is named here."""

    def find_class(self, module: str, name: str) -> Any:
        return {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda _, __, shape, *___: _Tensor(tuple(shape)),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }.get(f"{module}.{name}", Inert)

    def persistent_load(self, _: object) -> None:
        return None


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
        yield
    except Exception as error:  # each format has error types of its own
        # torch's refusal opens with advice to run the pickled code after all.
        is_refusal = isinstance(error.__context__, pickle.UnpicklingError)
        cause = str(error.__context__ if is_refusal else error).strip().partition("\n")[0]
        raise ModelError(
            f"cannot read {path} as weights ({cause}). Fetch it again, or save it as safetensors."
        ) from error


def _unpickle_shapes(file: IO[bytes]) -> object:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return _ShapeUnpickler(archive.open(name)).load()
    file.seek(0)
    for _ in range(_PICKLES_BEFORE_CONTENT):
        _ShapeUnpickler(file).load()
    return _ShapeUnpickler(file).load()
