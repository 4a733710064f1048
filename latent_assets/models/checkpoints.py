"""This module reads a checkpoint's names, shapes, metadata and small tensors, without torch.

A checkpoint is a safetensors file, or a pickle that `torch.save` wrote. torch's `weights_only` mode
refuses a pickle that also holds training arguments or callbacks, as many published ones do. Our
reader imports nothing and runs no code: it replaces unknown objects with inert stubs.
"""

import math
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ModelError, first_line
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
_ZIP_MAGIC = b"PK\3\4"

# Stubbing these functions would be safe, but the user should learn that a file refers to them.
_HOSTILE = ("os.", "posix.", "nt.", "subprocess.", "builtins.exec", "builtins.eval")
# Before torch 1.6, a file was a series of pickles: magic number, version, platform and content.
_PICKLES_BEFORE_CONTENT = 3
_COUNT_BYTES = 8


class KeyMap(NamedTuple):
    prefixes: Sequence[str] = ("",)
    """The model's tensor names start with the first of these prefixes that `marker` follows."""
    marker: str = ""
    wanted: str = ""
    """Only the names that start with this pattern, once the prefix is removed, are kept."""
    renames: Sequence[tuple[str, str]] = ()
    """Each (pattern, replacement) is applied in turn."""

    def resolve(self, names: Collection[str]) -> dict[str, str]:
        """Map each wanted tensor name in the file to its name in the torch module."""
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
    """Return the metadata strings in a safetensors header. Other formats have none."""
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
    """Parse the header ourselves, as the safetensors library needs torch to read bfloat16."""
    length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
    header: dict[str, Any] = parse_json(file.read(min(length, os.fstat(file.fileno()).st_size)))
    return header


def is_safetensors(path: Path) -> bool:
    start = _start(path)
    return start[_HEADER_LENGTH_BYTES:].startswith(b"{") and not start.startswith(_ZIP_MAGIC)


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


class ElementType(NamedTuple):
    name: str | None
    """This is torch's name for the dtype, or None if the dtype is not supported."""
    size: int


_ELEMENT_TYPES = {
    "torch.DoubleStorage": ElementType("float64", 8),
    "torch.FloatStorage": ElementType("float32", 4),
    "torch.HalfStorage": ElementType("float16", 2),
    "torch.BFloat16Storage": ElementType("bfloat16", 2),
    "torch.LongStorage": ElementType("int64", 8),
    "torch.IntStorage": ElementType("int32", 4),
    "torch.ShortStorage": ElementType("int16", 2),
    "torch.CharStorage": ElementType("int8", 1),
    "torch.ByteStorage": ElementType("uint8", 1),
    "torch.BoolStorage": ElementType("bool", 1),
    "torch.ComplexFloatStorage": ElementType(None, 8),
    "torch.ComplexDoubleStorage": ElementType(None, 16),
}
_UNTYPED = ElementType(None, 1)


class PickledTensor(NamedTuple):
    """A tensor is a view of a storage. Its offset and strides count elements."""

    storage: str
    element: ElementType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def open_pickled(file: IO[bytes]) -> tuple[dict[str, PickledTensor], Callable[[str], bytes]]:
    """Return the tensors by name, and a function that reads a storage while the file is open."""
    is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    file.seek(0)
    content, read_storage = _open_zip(file) if is_zip else _open_run_of_pickles(file)
    return dict(_tensors_in(content)), read_storage


def _tensors_in(content: object, prefix: str = "") -> Iterator[tuple[str, PickledTensor]]:
    """Yield the tensors of nested dictionaries, under dotted names."""
    if isinstance(content, PickledTensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors_in(value, f"{prefix}{key}.")


def _open_zip(file: IO[bytes]) -> tuple[object, Callable[[str], bytes]]:
    archive = zipfile.ZipFile(file)
    folder = (names := archive.namelist())[0].partition("/")[0]
    if f"{folder}/constants.pkl" in names:
        raise ValueError("it is a TorchScript program")
    if f"{folder}/byteorder" in names and archive.read(f"{folder}/byteorder") != b"little":
        raise ValueError("it is big-endian")
    content = _Unpickler(archive.open(f"{folder}/data.pkl")).load()
    return content, lambda key: archive.read(f"{folder}/data/{key}")


def _open_run_of_pickles(file: IO[bytes]) -> tuple[object, Callable[[str], bytes]]:
    for _ in range(_PICKLES_BEFORE_CONTENT):
        _Unpickler(file).load()
    content = (unpickler := _Unpickler(file)).load()
    # A list of the storages follows, and then each one's count of elements and its bytes.
    starts = {}
    for key in _Unpickler(file).load():
        starts[key] = file.seek(_COUNT_BYTES, 1)
        file.seek(unpickler.storage_bytes[key], 1)
    if file.tell() > file.seek(0, 2):
        raise ValueError("it is cut short")

    def read_storage(key: str) -> bytes:
        file.seek(starts[key])
        return file.read(unpickler.storage_bytes[key])

    return content, read_storage


class _Inert(dict[object, object]):
    """This stub accepts any operation that unpickling applies to an object, dict, list or set."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    def _ignore(self, _: object) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storage_bytes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("__builtin__", "builtins")
        if full_name.startswith(_HOSTILE):
            raise pickle.UnpicklingError(f"it would run {full_name}")
        match full_name:
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3":
                return lambda storage, offset, shape, strides, *_: PickledTensor(
                    storage[0], storage[1], offset, tuple(shape), tuple(strides)
                )
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor._rebuild_from_type_v2":  # The tensor has attributes.
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return _ELEMENT_TYPES.get(full_name, _Inert)

    def persistent_load(self, saved: Any) -> object:
        if saved[0] != "storage":
            return _Inert
        _, storage_type, key, _, count, *_ = saved
        element = storage_type if isinstance(storage_type, ElementType) else _UNTYPED
        self.storage_bytes[key] = count * element.size
        return key, element
