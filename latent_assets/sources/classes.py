"""Labels from folder names."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from latent_assets.errors import SourceError, abridge
from latent_assets.sources.contract import NO_LABEL

logger = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"(train(ing)?|val(id(ation)?)?|eval|dev|test(ing)?)[-_]?\d*", re.I)


class Classes:
    """A sample's class is its first folder below the location that holds it.

    `bases` are the locations' own roots, as prefixes of keys: `""` or `"part/train/"`.
    """

    def __init__(self, bases: Collection[str], names: Iterable[str] = ()) -> None:
        self.names = sorted(names)
        self._bases = bases
        self._labels = {name: label for label, name in enumerate(self.names)}

    def label(self, key: str) -> int:
        return self._labels.get(self.folder_of(key), NO_LABEL)

    def folder_of(self, key: str) -> str:
        """Empty if the key lies directly in its location."""
        start = 0
        while (slash := key.find("/", start)) >= 0:
            if key[:start] in self._bases:
                return key[start:slash]
            start = slash + 1
        return ""


def find_classes(
    root: Path,
    bases: Collection[str],
    images: Sequence[str],
    archives: Sequence[str],
    folders: Mapping[str, bool],
) -> Classes:
    """`folders` tells of each folder, named with a final slash, whether it leads to a store.

    An empty class counts, as in torchvision, so that it shifts no later label.
    """
    folder_of = Classes(bases).folder_of
    with_images = set(map(folder_of, images))
    with_samples = with_images | set(map(folder_of, archives))
    _refuse_splits(root, with_samples - {""})
    if not with_images - {""}:
        return Classes(bases)
    with_stores = {folder_of(folder) for folder, has_store in folders.items() if has_store}
    if empty := set(map(folder_of, folders)) - with_samples - with_stores - {""}:
        logger.warning("These class folders hold no images: %s.", abridge(sorted(empty)))
    if "" in with_images:
        unlabelled = abridge(key for key in images if not folder_of(key))
        logger.warning("These files are in no class folder: %s.", unlabelled)
    classes = Classes(bases, (with_images | empty) - {""})
    logger.info("Class folders (%d): %s.", len(classes.names), abridge(classes.names))
    return classes


def _refuse_splits(root: Path, folders: set[str]) -> None:
    splits = sorted(filter(_SPLIT_NAME.fullmatch, folders))
    # One such name among others is a class: many datasets have pictures of trains.
    if len(splits) > 1 or (splits and len(folders) == 1):
        raise SourceError(
            f"{root} holds {' and '.join(f'{name}/' for name in splits)}, which look like splits, "
            "not classes. Which one is meant? Name it in `split`, or give it as the source. "
            "To use several, give them as a list."
        )
