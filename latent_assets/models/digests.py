"""This module hashes the files of weights, and remembers the hashes of large ones between runs.

Every `plan` and every rerun needs the hashes for its fingerprints, and a language model's files
would take a minute to read.
"""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from latent_assets.hashing import digest_file, digest_json
from latent_assets.models.host import cache_folder

LARGE_BYTES = 2**30
# A file system's clock is coarse, so a file this young could change again with the same times.
SECONDS_TO_SETTLE = 3
_FILES_AT_ONCE = 4


def digest_weights(paths: Sequence[Path]) -> str:
    with ThreadPoolExecutor(_FILES_AT_ONCE, "hashing") as threads:
        return digest_json(list(threads.map(_remembered_digest, paths)))


def _remembered_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < LARGE_BYTES or time.time() - status.st_ctime < SECONDS_TO_SETTLE:
        return digest_file(path)
    note = _note_of(path)
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", digest := note.read_text()):
            return digest
    digest = digest_file(path)
    with suppress(OSError):  # The home directory may be missing or read-only.
        if _note_of(path) == note:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest


def _note_of(path: Path) -> Path:
    """Return the file that holds the hash. Its name changes whenever the weights may have."""
    status = path.stat()
    version = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return cache_folder("hashes") / digest_json([str(path.resolve()), *version])
