"""This module writes what `np.savez` does: an uncompressed zip with a `.npy` file for each array.

`np.savez` copies each array, and goes back to mend each member's header. For a trainer's small
caches that takes longer than the writing itself. A file here must stay below 4 GiB.
"""

import io
import struct
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

_ZIP_VERSION = 20
_FIRST_OF_JANUARY_1980 = 0x21


def write_npz(file: IO[bytes], arrays: Mapping[str, ArrayLike]) -> None:
    directory, offset = b"", 0
    for key, array in arrays.items():
        values, name = np.asarray(array, order="C"), f"{key}.npy".encode("ascii")
        header = _npy_header(values.dtype, values.shape)
        checksum, size = zlib.crc32(values.data, zlib.crc32(header)), len(header) + values.nbytes
        # The zeros stand for no flags, no compression, midnight, and no extra field.
        fields = _ZIP_VERSION, 0, 0, 0, _FIRST_OF_JANUARY_1980, checksum, size, size, len(name), 0
        member = struct.pack("<5H3I2H", *fields)
        directory += struct.pack("<4sH26s10xI", b"PK\1\2", _ZIP_VERSION, member, offset) + name
        offset += file.write(b"PK\3\4" + member + name + header) + file.write(values.data)
    count = len(arrays)
    file.write(
        directory + struct.pack("<4s4x2H2I2x", b"PK\5\6", count, count, len(directory), offset)
    )


@lru_cache(maxsize=1024)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    description: Any = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()
