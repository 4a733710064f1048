"""This module finds the tensors in a file of `torch.save`, without torch and without running code.

torch's own safe mode refuses a file that also holds a run's arguments or callbacks, as many
published ones do. Here nothing is imported: whatever is not a tensor becomes an inert stand-in.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

ZIP_MAGIC = b"PK\3\4"

# These would be harmless as stand-ins, but a user should learn that a checkpoint names them.
_HOSTILE = ("os.", "posix.", "nt.", "subprocess.", "builtins.exec", "builtins.eval")
# Before torch 1.6, a file was a run of pickles: a magic number, a version, a platform, the content.
_PICKLES_BEFORE_CONTENT = 3
_COUNT_BYTES = 8


class ElementType(NamedTuple):
    name: str | None
    """This is torch's name for the type, or None if weights may not have it."""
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
    is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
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
    """This stand-in accepts whatever a pickle does to an object, a mapping, a list or a set."""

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
            case "torch._tensor._rebuild_from_type_v2":  # This rebuilds a tensor with attributes.
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return _ELEMENT_TYPES.get(full_name, _Inert)

    def persistent_load(self, saved: Any) -> object:
        if saved[0] != "storage":
            return _Inert
        _, storage_type, key, _, count, *_ = saved
        element = storage_type if isinstance(storage_type, ElementType) else _UNTYPED
        self.storage_bytes[key] = count * element.size
        return key, element
