"""These rules find samples that are passed over, and files that are stored by mistake."""

import re
from itertools import islice
from pathlib import Path

from latent_assets.errors import abridge
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import AUDIO, IMAGES, VIDEOS_AND_IMAGES, suffix_of
from latent_assets.sources.layout.inventory import FILES_OPENED, Inventory, split_key
from latent_assets.sources.members import ARCHIVE_SUFFIXES
from latent_assets.sources.selection import as_literal_pattern
from latent_assets.sources.tables.formats import TABLE_SUFFIXES

MAX_ILLUSTRATIONS = 32
"""A dataset's README has at most this many pictures."""

_UNREAD_IMAGES = (
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".psd", ".tga", ".pcx"),
    *(".dds", ".qoi", ".jxr", ".dcm"),
)
_IMAGE_SIGNATURE = rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP"
_UNREAD_MEDIA = {
    IMAGES: _UNREAD_IMAGES,
    VIDEOS_AND_IMAGES: _UNREAD_IMAGES,
    AUDIO: (".mp2", ".sph", ".avi", ".flv"),
}
_MEDIA_SIGNATURES = {
    IMAGES: re.compile(_IMAGE_SIGNATURE, re.S),
    VIDEOS_AND_IMAGES: re.compile(_IMAGE_SIGNATURE + rb"|....ftyp(?!M4A)|\x1aE\xdf\xa3", re.S),
    AUDIO: re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3", re.S),
}
_UNREAD_ARCHIVE = re.compile(
    r"(.*)\.(7z|rar|tar\.(xz|bz2|zst)|txz|tbz2?|(zip|7z|tar|tar\.gz)\.(0*[01]|aa)|z01)", re.I
)


def unread_media(inventory: Inventory) -> Doubt | None:
    """Find samples in a format that is not read, or under a name that hides them."""
    content, members = inventory.context.rules.content, inventory.context.rules.members
    if content not in _UNREAD_MEDIA or members.sample:
        return None
    files = inventory.others.examples
    unread = [file for file in files if file.lower().endswith(_UNREAD_MEDIA[content])]
    if unread := [file for file in unread if not inventory.ending_beside_a_sample(file)]:
        return Doubt(
            f"Files such as {', '.join(unread[:3])} are left out, as their format is not read. "
            "Convert them."
        )
    if not (inventory.archive or isinstance(inventory.context.root, Path)):
        return None  # Each look at a remote file would cost every listing a request.
    one_of_each: dict[str, str] = {}
    for file in files:
        if not (file.endswith(TABLE_SUFFIXES) or content.includes(file)):
            one_of_each.setdefault(suffix_of(file), file)
    for file in islice(one_of_each.values(), 2 * FILES_OPENED):
        is_media = _MEDIA_SIGNATURES[content].match(inventory.read_start(file))
        if is_media and not inventory.ending_beside_a_sample(file):
            finding = f"Files such as {file} are {content.plural}, but their ending hides that."
            ending = split_key(file)[1].partition(".")[2]
            if inventory.archive and ending and not inventory.count:
                return Doubt(finding, "To read them", {"members": {"sample": ending}})
            return Doubt(f"{finding} Rename them.")
    return None


def unread_archives(inventory: Inventory) -> Doubt | None:
    """Find archives inside an archive, and archives in a format that is not read."""
    files = inventory.others.examples
    inner = [file for file in files if file.lower().endswith(ARCHIVE_SUFFIXES)]
    if inventory.archive and inner and inventory.context.rules.members.archives is None:
        finding = f"Archives inside an archive, such as {', '.join(inner[:3])}, are not read."
        return Doubt(finding, "To read them", {"members": {"archives": True}})
    packed = filter(None, map(_UNREAD_ARCHIVE.fullmatch, files))
    if unread := [found[0] for found in packed if not _has_folder(inventory, f"{found[1]}/")]:
        return Doubt(
            f"{abridge(unread, 3)} cannot be read, as only whole tar, gzip and zip archives can. "
            "Unpack such an archive first."
        )
    return None


def illustrations(inventory: Inventory) -> Doubt | None:
    """Find the few pictures that a README has, beside archives that hold the dataset."""
    is_few = 0 < inventory.count <= MAX_ILLUSTRATIONS
    has_more_packed = any(each.count > inventory.count for each in inventory.opened)
    if not (is_few and has_more_packed and inventory.others.has_readme):
        return None
    return Doubt(
        f"{abridge(inventory.some_keys, 3)} may only illustrate the README, but are stored beside "
        "the samples of the archives.",
        "To leave them out",
        {"exclude": list(map(as_literal_pattern, inventory.some_keys))},
    )


def _has_folder(inventory: Inventory, folder: str) -> bool:
    return any(prefix.startswith(folder) for prefix in inventory.folders)
