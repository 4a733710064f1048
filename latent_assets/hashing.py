"""Every content hash and fingerprint comes from here, as SHA-256 cut to 32 hex digits."""

import hashlib
import json
from pathlib import Path

_HEX_DIGITS = 32


def digest_bytes(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()[:_HEX_DIGITS]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HEX_DIGITS]


def digest_json(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
