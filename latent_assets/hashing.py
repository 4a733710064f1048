"""Every content hash and fingerprint comes from here, as SHA-256 cut to 32 hex digits."""

import hashlib
import json
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, cast

_HEX_DIGITS = 32


def digest_bytes(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()[:_HEX_DIGITS]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return digest_stream(file)


def digest_stream(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()[:_HEX_DIGITS]


def digest_json(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
