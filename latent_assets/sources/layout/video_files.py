"""These rules find videos that are skipped, and pictures that only show a video."""

from collections import defaultdict
from collections.abc import Collection

from latent_assets.sources.context import SourceOptions
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import IMAGES, UNREAD_VIDEO_SUFFIXES, VIDEOS
from latent_assets.sources.layout.inventory import Inventory, split_key
from latent_assets.sources.selection import as_literal_pattern, escape_pattern

USE_VIDEO = "To encode clips, give the recipe a section `video` in the place of `image`."

_CONVERT = "Convert the videos to MP4, MOV, MKV or WebM."
_MAX_FILES_LISTED = 20


def advice_on_videos(suffixes: Collection[str], options: SourceOptions) -> str:
    """Return a further sentence for the error about a source that has only these endings."""
    if options.content == IMAGES and any(map(VIDEOS.includes, suffixes)):
        return f" {USE_VIDEO}"
    if options.takes_videos and any(suffix in UNREAD_VIDEO_SUFFIXES for suffix in suffixes):
        return f" {_CONVERT}"
    return ""


def videos_among_images(inventory: Inventory) -> Doubt | None:
    """Find a dataset of videos under a recipe for images. A few videos among photos are strays."""
    options, others = inventory.context.rules, inventory.others
    if options.content != IMAGES or options.members.sample or inventory.archives:
        return None
    count = sum(count for suffix, count in others.counts.items() if VIDEOS.includes(suffix))
    examples = list(filter(VIDEOS.includes, others.examples))
    if not examples or count < inventory.count:
        return None
    return Doubt(f"Videos such as {', '.join(examples[:3])} are left out. {USE_VIDEO}")


def videos_in_other_formats(inventory: Inventory) -> Doubt | None:
    """Find videos such as `a.avi`, unless a converted `a.mp4` lies beside them."""
    if not inventory.context.rules.takes_videos or inventory.context.rules.members.sample:
        return None
    files = (f for f in inventory.others.examples if f.lower().endswith(UNREAD_VIDEO_SUFFIXES))
    if not (unread := [file for file in files if not _lies_beside_a_video(inventory, file)]):
        return None
    return Doubt(
        f"Videos such as {', '.join(unread[:3])} are left out, as their format is not read. "
        f"{_CONVERT}"
    )


def thumbnails_of_videos(inventory: Inventory) -> Doubt | None:
    """Find images such as `a.jpg` beside `a.mp4`, which would share the video's caption."""
    if not inventory.context.rules.takes_videos:
        return None
    thumbnails, images = defaultdict(list), defaultdict(list)
    for key in filter(IMAGES.includes, inventory.affordable_keys()):
        ending = key.rpartition(".")[2]
        images[ending].append(key)
        if _lies_beside_a_video(inventory, key):
            thumbnails[ending].append(key)
    if not thumbnails:
        return None
    patterns = []
    for ending, keys in thumbnails.items():
        if len(keys) == len(images[ending]) > 1:
            patterns.append(f"*.{escape_pattern(ending)}")
        else:
            patterns += map(as_literal_pattern, keys)
    examples = [key for keys in thumbnails.values() for key in keys][:3]
    return Doubt(
        f"Images such as {', '.join(examples)} lie beside a video of their name. They look like "
        "thumbnails, but are stored as clips of one frame, with the video's caption.",
        "To leave them out",
        {"exclude": patterns} if len(patterns) <= _MAX_FILES_LISTED else {},
    )


def _lies_beside_a_video(inventory: Inventory, file: str) -> bool:
    """Tell whether a file such as `a.jpg` or `a.mp4.jpg` is named for the sample `a.mp4`."""
    prefix, stem = split_key(file.rpartition(".")[0])
    namesakes = inventory.names_with_stem(prefix, stem)
    if inventory.is_sample(prefix + stem):
        namesakes.append(stem)
    return any(map(VIDEOS.includes, namesakes))
