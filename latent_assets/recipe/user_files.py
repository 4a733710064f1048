"""This module reads the text files that users write: recipes, label maps and captions.

The readers refuse a path that names a pipe or a device, and JSON that is nested too deeply.
"""

import codecs
import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

MAX_NESTING = 100


class NotAFileError(OSError):
    """The path names a pipe, a device or a socket, which could keep a reader waiting for ever."""

    def __init__(self) -> None:
        super().__init__(None, "it is a pipe, a device or a socket, but must be a regular file")


class TooDeepError(ValueError):
    """A document is nested so deeply that merely printing it could overflow the stack."""

    def __init__(self) -> None:
        super().__init__(f"it is nested deeper than the limit of {MAX_NESTING} levels")


def open_file(path: Path, buffering: int = -1) -> IO[bytes]:
    """Open a regular file for reading, and raise `NotAFileError` for anything else."""
    _refuse_special(os.stat(path).st_mode)  # Merely opening a device can have an effect.
    return _open_without_waiting(path, buffering)


def read_file_or_pipe(path: Path, size: int) -> bytes:
    """Read up to `size` bytes of a regular file, of standard input, or of a pipe with a writer."""
    status = os.stat(path)
    is_pipe = stat.S_ISFIFO(status.st_mode)
    if not (is_pipe or _is_standard_input(status)):
        _refuse_special(status.st_mode)
    with _open_without_waiting(path) as file:
        data = b""
        # One read of the whole size would reserve that much memory, however small the file is.
        while more := file.read(min(size - len(data), max(len(data), 2**16))):
            data += more
    if is_pipe and not data:
        raise OSError(None, "it is a pipe that nothing writes to")
    return data


def encoding_of(start: bytes) -> str:
    """Return UTF-16 if the text starts with that byte order mark, as on Windows, or else UTF-8."""
    # `webencodings.decode` has this policy too, but a streamed table needs the codec's name.
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_utf16 else "utf-8-sig"


def decode_text(data: bytes) -> str:
    return data.decode(encoding_of(data))


def parse_json(
    text: str | bytes, make_object: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> Any:
    """Parse JSON, and raise a `ValueError` if it is malformed or nested too deeply."""
    try:
        document = json.loads(text, object_pairs_hook=make_object)
    except RecursionError:
        raise TooDeepError from None
    level = [document]
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        if not containers:
            return document
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    raise TooDeepError


def _refuse_special(mode: int) -> None:
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # `open` has its own error for a folder.
        raise NotAFileError


def _is_standard_input(status: os.stat_result) -> bool:
    try:
        return os.path.samestat(status, os.fstat(0))
    except OSError:
        return False


def _open_without_waiting(path: Path, buffering: int = -1) -> IO[bytes]:
    """Open a file without blocking, as a plain `open` of a FIFO would wait for a writer."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY)
        os.set_blocking(descriptor, True)
        return descriptor

    return open(path, "rb", buffering, opener=opener)
