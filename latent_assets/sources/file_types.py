"""This module tells from a name what a file or a folder is, on disk or in an archive."""

import os
import re
from collections import Counter
from typing import NamedTuple

from latent_assets.errors import abridge


class FileTypes(NamedTuple):
    """File types have the extensions that make a file a sample, and a plural for messages."""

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

# An archive's stamp digests these values, so a change makes a run read every archive again.
IMAGES = FileTypes("images", _IMAGE_SUFFIXES)
AUDIO = FileTypes("audio files", _AUDIO_SUFFIXES)
NPY_FILES = FileTypes(".npy files", (".npy",))
NPZ_FILES = FileTypes(".npz files", (".npz",))

# REPA and edm2 number their files, a thousand to a folder. Such a folder is not a class.
NUMBERED_FILE = re.compile(r"\d{5}/img(-mean-std-)?\d{8}\.\w+$")
SPLIT_NAME = re.compile(r"(train(ing)?|val(id(ation)?)?|eval|dev|test(ing)?)[-_]?\d*", re.I)


def is_clutter_folder(name: str) -> bool:
    """Tell whether a folder is hidden, or is one that an operating system or a NAS leaves."""
    is_hidden = name.startswith(".") and name != ".."
    return is_hidden or name in ("__MACOSX", "@eaDir", "lost+found")


def is_clutter_file(name: str) -> bool:
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db", "desktop.ini")


class SkippedFiles(Counter[str]):
    """This class counts skipped files by their extension, and prints as `2 .md, 1 .py`."""

    def add(self, name: str) -> None:
        self[os.path.splitext(name)[1].lower() or "without an extension"] += 1

    def __str__(self) -> str:
        return abridge(f"{count:,} {suffix}" for suffix, count in self.most_common())
