"""This module tells from a name what a file or a folder is, on disk or in an archive."""

import os
import re
from collections import Counter
from typing import NamedTuple

from latent_assets.errors import abridge

# A browser saves `a.jpg?w=640` under that name. Its caption's file starts with the same name.
_BEFORE_A_QUERY = re.compile(r"(.*?)\?.*(?<!\.txt)(?<!\.json)(?<!\.caption)", re.S)


class FileTypes(NamedTuple):
    """File types have the extensions that make a file a sample, and a plural for messages.

    An archive's stamp digests `plural` and `suffixes`, so a change to them would make a run read
    every archive again. A new extension goes into `later_suffixes`.
    """

    plural: str
    suffixes: tuple[str, ...]
    later_suffixes: tuple[str, ...] = ()

    def includes(self, name: str) -> bool:
        lowered = name.lower()
        if lowered.endswith(self.suffixes) or lowered.endswith(self.later_suffixes):
            return True
        address = _BEFORE_A_QUERY.fullmatch(lowered) if "?" in name else None
        return address is not None and self.includes(address[1])


_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".avifs", ".heic", ".heif"),
)
_AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".flac"),
    *(".ogg", ".oga", ".opus", ".mp3", ".mp4", ".m4a", ".m4v", ".mov", ".mkv", ".mka", ".webm"),
)
_LATER_IMAGE_SUFFIXES = (
    *(".jxl", ".hif", ".heics", ".heifs", ".j2k", ".jpx", ".jpf", ".jif", ".jfi", ".pjpeg", ".pjp"),
    *(".jpg_large", ".jpg-large", ".jpg:large", ".jpg_medium", ".jpg_small", ".jpg_orig"),
    *(".jpg:orig", ".jpg!d", ".png_large", ".png-large", ".png:large", ".png_orig", ".png:orig"),
)
_LATER_AUDIO_SUFFIXES = (
    *(".aac", ".adts", ".wma", ".wmv", ".m4b", ".m4r", ".mpga", ".weba", ".3gp", ".bwf", ".ac3"),
    *(".eac3", ".dts", ".amr", ".wv", ".ape", ".tta", ".mpc", ".dsf", ".spx"),
)
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm")
UNREAD_VIDEO_SUFFIXES = (
    *(".avi", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mxf", ".rm", ".rmvb", ".dv", ".y4m", ".h264", ".h265", ".hevc", ".r3d", ".braw"),
)
"""The decoder refuses these containers, as it checks the structure of MP4 and Matroska only."""

IMAGES = FileTypes("images", _IMAGE_SUFFIXES, _LATER_IMAGE_SUFFIXES)
AUDIO = FileTypes("audio files", _AUDIO_SUFFIXES, _LATER_AUDIO_SUFFIXES)
VIDEOS = FileTypes("videos", _VIDEO_SUFFIXES)
VIDEOS_AND_IMAGES = FileTypes(
    "videos or images", _VIDEO_SUFFIXES + _IMAGE_SUFFIXES, _LATER_IMAGE_SUFFIXES
)
NPY_FILES = FileTypes(".npy files", (".npy",))
NPZ_FILES = FileTypes(".npz files", (".npz",))

# REPA and edm2 number their files, a thousand to a folder. Such a folder is not a class.
NUMBERED_FILE = re.compile(r"\d{5}/img(-mean-std-)?\d{8}\.\w+$")
# ImageNet names its classes by WordNet's synsets, whose numbers are below 16 million.
SYNSET = re.compile(r"(?<![A-Za-z0-9])n(?:0[0-9]|1[0-5])[0-9]{6}(?![A-Za-z0-9])")
METADATA_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

_CLUTTER_FOLDER = re.compile(
    r"\.(?!\.$).*|__MACOSX|__pycache__|lost\+found|Network Trash Folder|Temporary Items"
    r"|(?i:\$Recycle\.Bin)|RECYCLER|System Volume Information|FOUND\.\d{3}|LOST\.DIR"
    r"|@eaDir|@tmp|@__thumb|@Recycle|@Recently-Snapshot|@sharebin|#recycle|[#~]snapshot",
    re.S,
)
_CLUTTER_FILES = {".DS_Store", "Thumbs.db", "ehthumbs.db", "desktop.ini", ".nomedia"}
# Android renames a deleted or unfinished photo in place.
_CLUTTER_PREFIXES = ("._", ".trashed-", ".pending-")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_EXAMPLES_OF_A_SUFFIX = 200
_EXAMPLES_IN_A_FOLDER = 4


def is_clutter_folder(name: str) -> bool:
    """Tell whether a folder is hidden, or is a bin or a cache of an operating system or a NAS."""
    return bool(_CLUTTER_FOLDER.fullmatch(name))


def is_clutter_file(name: str) -> bool:
    return name.startswith(_CLUTTER_PREFIXES) or name in _CLUTTER_FILES


def is_clutter(path: str) -> bool:
    """Tell whether a file is clutter, or lies in a folder that is."""
    *folders, name = path.split("/")
    return is_clutter_file(name) or any(map(is_clutter_folder, folders))


def words_of(name: str) -> list[str]:
    """Return the words of a name in lower case: `JPEGImages_2` has `jpeg` and `images`."""
    return [word.lower() for word in _WORD.findall(name)]


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


class OtherFiles:
    """This class counts the files that are not samples, and prints as `2 .md, 1 .py`.

    `examples` has the keys of the first files with each extension, and of a few in every folder.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: list[str] = []
        self._folder, self._in_folder = "", 0

    def add(self, folder: str, name: str) -> None:
        suffix = suffix_of(name)
        self.counts[suffix] += 1
        self._in_folder = self._in_folder + 1 if folder == self._folder else 1
        self._folder = folder
        if self._in_folder <= _EXAMPLES_IN_A_FOLDER or self.counts[suffix] <= _EXAMPLES_OF_A_SUFFIX:
            self.examples.append(folder + name)

    @property
    def has_readme(self) -> bool:
        return any(file.lower().startswith("readme") for file in self.examples)

    def __str__(self) -> str:
        counts = self.counts.most_common()
        return abridge(f"{count:,} {suffix or 'without an extension'}" for suffix, count in counts)
