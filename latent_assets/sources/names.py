"""What a file's name says about it, in a folder or in an archive."""

import os
from collections import Counter

from latent_assets.errors import abridge

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".avifs", ".heic", ".heif"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_clutter_folder(name: str) -> bool:
    return name in ("__MACOSX", "@eaDir", "lost+found") or (name[:1] == "." and name != "..")


def is_clutter_file(name: str) -> bool:
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db", "desktop.ini")


class Skipped:
    """Counts the files that were passed over, by extension."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, name: str) -> None:
        self._counts[os.path.splitext(name)[1].lower() or "without an extension"] += 1

    def __bool__(self) -> bool:
        return bool(self._counts)

    def __str__(self) -> str:
        return abridge(f"{count:,} {suffix}" for suffix, count in self._counts.most_common())
