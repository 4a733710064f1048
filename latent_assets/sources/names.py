"""What a file's name says about it, in a folder or in an archive."""

import os
import re
from collections import Counter
from typing import NamedTuple

from latent_assets.errors import SourceError, abridge

MAX_FOLDER_DEPTH = 200


class FileTypes(NamedTuple):
    """The files that are samples."""

    plural: str
    suffixes: tuple[str, ...]

    def includes(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes)


_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".avifs", ".heic", ".heif"),
)
_AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".flac"),
    *(".ogg", ".oga", ".opus", ".mp3", ".mp4", ".m4a", ".m4v", ".mov", ".mkv", ".mka", ".webm"),
)

IMAGES = FileTypes("images", _IMAGE_SUFFIXES)
AUDIO = FileTypes("audio files", _AUDIO_SUFFIXES)
NPY_FILES = FileTypes(".npy files", (".npy",))
NPZ_FILES = FileTypes(".npz files", (".npz",))

# How REPA and edm2 number their files, a thousand to a folder. Such a folder is no class.
NUMBERED = re.compile(r"\d{5}/img(-mean-std-)?\d{8}\.\w+$")


def is_clutter_folder(name: str) -> bool:
    return name in ("__MACOSX", "@eaDir", "lost+found") or (name[:1] == "." and name != "..")


def is_clutter_file(name: str) -> bool:
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db", "desktop.ini")


def check_depth(folder: object, depth: int) -> None:
    """Refuse a folder that lies too deep. `depth` is the number of folders above it."""
    if depth > MAX_FOLDER_DEPTH:
        raise SourceError(
            f"{folder} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders. "
            "Move its files up, or remove it."
        )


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
