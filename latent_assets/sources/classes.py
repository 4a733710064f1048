"""Decides which of the source's top folders are classes."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from latent_assets.errors import SourceError, abridge
from latent_assets.sources.kinds import LOOSE

logger = logging.getLogger(__name__)

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def find_classes(root: Path, files: Mapping[str, Sequence[str]], folders: set[str]) -> list[str]:
    """The class names, by label.

    An empty one of `folders` counts too, as in torchvision, so that it shifts no later label.
    """
    with_images = _top_folders(files[LOOSE])
    with_samples = {top for found in files.values() for top in _top_folders(found)}
    _refuse_splits(root, with_samples)
    if not with_images:
        return []
    empty = folders - with_samples
    if empty:
        logger.warning("These class folders hold no images: %s.", abridge(sorted(empty)))
    if unlabelled := [key for key in files[LOOSE] if "/" not in key]:
        logger.warning("These files are in no class folder: %s.", abridge(unlabelled))
    return sorted(with_images | empty)


def _top_folders(keys: Sequence[str]) -> set[str]:
    return {key.partition("/")[0] for key in keys if "/" in key}


def _refuse_splits(root: Path, folders: set[str]) -> None:
    splits = sorted(folder for folder in folders if folder.lower() in _SPLIT_NAMES)
    # One such name among others is a class: many datasets have pictures of trains.
    if len(splits) > 1 or (splits and len(folders) == 1):
        raise SourceError(
            f"{root} holds {' and '.join(f'{name}/' for name in splits)}, which look like splits, "
            f"not classes. Which one is meant? Set `split: {splits[0]}`, "
            f"or use {root / splits[0]} as the source."
        )
