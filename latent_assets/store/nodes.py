"""Zarr's `zarr.json` documents, each sealed with a checksum of its own bytes."""

import json
from collections.abc import Mapping
from typing import Any

from awscrt.checksums import crc32c

from latent_assets.errors import DamagedStoreError
from latent_assets.store.files import Files

METADATA = "zarr.json"

_SEAL = "crc32c"
_BLANK_SEAL = "0" * 8
_CLOSING = b'"}}'
_TAIL = len(_BLANK_SEAL) + len(_CLOSING)


def metadata_path(node: str) -> str:
    return f"{node}/{METADATA}" if node else METADATA


def encode_node(metadata: Mapping[str, Any], attributes: Mapping[str, Any]) -> bytes:
    """The document, ending in an attribute that holds the CRC-32C of all bytes before its value."""
    document = {"zarr_format": 3, **metadata, "attributes": {**attributes, _SEAL: _BLANK_SEAL}}
    return _sealed(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def create_group(files: Files, node: str, attributes: Mapping[str, Any]) -> bool:
    """Create a group, and the groups above it, unless it exists. True if this call made it."""
    if files.exists(metadata_path(node)):
        return False
    if parent := node.rpartition("/")[0]:
        create_group(files, parent, {})
    return files.create(metadata_path(node), encode_node({"node_type": "group"}, attributes))


def restore_group(files: Files, node: str, attributes: Mapping[str, Any]) -> None:
    """Put a sound document in the place of a damaged one that held no record."""
    files.remove(metadata_path(node))
    create_group(files, node, attributes)


def read_attributes(files: Files, node: str) -> dict[str, Any]:
    path = metadata_path(node)
    document = files.read(path)
    if document != _sealed(document):
        raise DamagedStoreError(f"{path} fails its checksum")
    attributes: dict[str, Any] = json.loads(document)["attributes"]
    del attributes[_SEAL]
    return attributes


def _sealed(document: bytes) -> bytes:
    body = document[:-_TAIL]
    return b"%s%08x%s" % (body, crc32c(body), _CLOSING)
