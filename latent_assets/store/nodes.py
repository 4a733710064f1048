"""This module writes and checks the `zarr.json` of each group and array, and has their codecs.

Zarr calls a group or an array a node, and this package names a node by its path. Every document is
sealed: its last attribute holds the CRC-32C of all the bytes before that value.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from awscrt.checksums import crc32c
from numpy.typing import DTypeLike

from latent_assets.errors import DamagedStoreError
from latent_assets.store.files import Files
from latent_assets.store.records import ArrayRecord

METADATA = "zarr.json"
CHECKSUM_BYTES = 4

_ZSTD_LEVEL = 3
_SEAL_LENGTH = len('01234567"}}')
_RELEASED_KEY_ORDER = (  # noqa: SIM905
    "node_type shape data_type dimension_names fill_value chunk_grid chunk_key_encoding name "
    "configuration chunk_shape separator codecs index_codecs index_location endian cname clevel "
    "shuffle typesize blocksize"
).split()


def metadata_path(node: str) -> str:
    return f"{node}/{METADATA}" if node else METADATA


def create_group(files: Files, node: str, attributes: Mapping[str, Any]) -> bool:
    """Create a group and the groups above it. Return False if the group existed already."""
    # zarr-python is not used for groups, as it cannot seal a document or commit it durably.
    # Importing it would also make opening a store take 50% longer.
    if files.exists(metadata_path(node)):
        return False
    if parent := node.rpartition("/")[0]:
        create_group(files, parent, {})
    return files.create(metadata_path(node), _encode({"node_type": "group"}, attributes))


def restore_group(files: Files, node: str, attributes: Mapping[str, Any]) -> None:
    """Replace a group's damaged document with a valid one."""
    files.remove(metadata_path(node))
    create_group(files, node, attributes)


def read_attributes(files: Files, node: str) -> dict[str, Any]:
    """Return a group's attributes, or raise `DamagedStoreError` if its checksum fails."""
    attributes: dict[str, Any] = json.loads(_read_sealed(files, node))["attributes"]
    del attributes["crc32c"]
    return attributes


def array_metadata(array: ArrayRecord) -> bytes:
    """Return the sealed `zarr.json` document of an array."""
    return _encode(json.loads(json.dumps(_describe(array)), object_hook=_as_released), {})


def verify_array_metadata(files: Files, array: ArrayRecord) -> None:
    """Raise `DamagedStoreError` unless zarr-python opens the array as its receipt describes it."""
    import zarr
    from zarr.buffer.cpu import Buffer

    in_memory: Any = {METADATA: Buffer.from_bytes(_read_sealed(files, array.path))}
    with suppress(ValueError):  # zarr-python raises this if the document is not an array's.
        found = zarr.open_array(in_memory, mode="r", zarr_format=3).metadata.to_dict()
        if found | {"attributes": {}} == _describe(array):
            return
    raise DamagedStoreError(f"{metadata_path(array.path)} has changed")


def checksum(data: bytes | memoryview) -> bytes:
    return int.to_bytes(crc32c(data), CHECKSUM_BYTES, "little")


def has_checksum(stored: bytes) -> bool:
    """Tell whether the bytes end with the checksum of the rest, as a chunk and an index do."""
    return stored[-CHECKSUM_BYTES:] == checksum(memoryview(stored)[:-CHECKSUM_BYTES])


def is_sealed(document: bytes) -> bool:
    return document == _seal(document)


@cache
def blosc_codec(itemsize: int) -> Any:
    """Return the numcodecs codec that zarr-python itself uses for the chunks of these arrays."""
    from numcodecs import Blosc  # The import is slow, and most stores are not compressed.

    return Blosc("zstd", _ZSTD_LEVEL, Blosc.SHUFFLE, typesize=itemsize)


def fill_value_of(dtype: DTypeLike) -> float:
    """Return the fill value of an array of this type.

    Other readers return the fill value for a lost file, so it must not look like data. No token
    code is -1, and in int8 features four bytes of -1 decode to a scale of NaN. A mask has no spare
    value, and 0 at least trains nothing. Our own readers raise, and never use the fill value.
    """
    return {"i": -1, "u": 0, "f": np.nan}[np.dtype(dtype).kind]


def _describe(array: ArrayRecord) -> dict[str, Any]:
    """Create the array in memory with zarr-python, and return its metadata."""
    import zarr  # Only writing and verifying arrays pay for this import.
    from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec

    blosc = BloscCodec(cname="zstd", clevel=_ZSTD_LEVEL, shuffle="shuffle")
    return zarr.create_array(
        {},
        zarr_format=3,
        shape=array.shape,
        dtype=array.dtype,
        dimension_names=array.dimensions,
        chunks=(array.chunk_length, *array.shape[1:]),
        shards=(array.chunk_length * array.chunks_per_file, *array.shape[1:]),
        serializer=BytesCodec(endian="little"),
        compressors=[blosc, Crc32cCodec()] if array.compression == "zstd" else [Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        fill_value=fill_value_of(array.dtype),
    ).metadata.to_dict()


def _as_released(part: dict[str, Any]) -> dict[str, Any]:
    """Format a JSON object as the first release did, since its `verify` compares bytes."""
    if part.get("name") == "bytes":  # zarr-python leaves out the byte order of int8.
        return {"name": "bytes", "configuration": {"endian": "little"}}
    return {key: part[key] for key in _RELEASED_KEY_ORDER if key in part}


def _encode(metadata: Mapping[str, Any], attributes: Mapping[str, Any]) -> bytes:
    document = {"zarr_format": 3, **metadata, "attributes": {**attributes, "crc32c": "0" * 8}}
    return _seal(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def _read_sealed(files: Files, node: str) -> bytes:
    document = files.read(metadata_path(node))
    if not is_sealed(document):
        raise DamagedStoreError(f"{metadata_path(node)} fails its checksum")
    return document


def _seal(document: bytes) -> bytes:
    body = document[:-_SEAL_LENGTH]
    return b'%s%08x"}}' % (body, crc32c(body))
