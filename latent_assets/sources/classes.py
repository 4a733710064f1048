"""The labels of loose files: from a `dataset.json`, or else from folder names."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from latent_assets.errors import SourceError, abridge
from latent_assets.sources.contract import NO_LABEL
from latent_assets.sources.label_map import LabelMap
from latent_assets.sources.remote_paths import SourcePath
from latent_assets.strictness import warn_or_refuse

logger = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"(train(ing)?|val(id(ation)?)?|eval|dev|test(ing)?)[-_]?\d*", re.I)


@dataclass(frozen=True)
class Classes:
    """A sample's class is its first folder below the location that holds it.

    `bases` are the locations' own roots, as prefixes of keys: `""` or `"part/train/"`.
    `by_key` has the labels that a `dataset.json` gives instead.
    """

    bases: Collection[str]
    by_folder: Mapping[str, int] = field(default_factory=dict)
    by_key: Mapping[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """By label. Empty unless every label from 0 up belongs to one folder."""
        names = sorted(self.by_folder, key=self.by_folder.__getitem__)
        is_numbered = all(self.by_folder[name] == label for label, name in enumerate(names))
        return names if is_numbered and not self.by_key else []

    def label(self, key: str) -> int:
        if key in self.by_key:
            return self.by_key[key]
        return self.by_folder.get(self.folder_of(key), NO_LABEL)

    def labels(self, keys: Sequence[str]) -> list[int]:
        """The same for many keys, with one look-up for each folder."""
        if self.by_key:
            return list(map(self.label, keys))
        folders = [key.rpartition("/")[0] for key in keys]
        labels = {folder: self.label(f"{folder}/") for folder in set(folders)}
        return [labels[folder] for folder in folders]

    def folder_of(self, key: str) -> str:
        """Empty if the key lies directly in its location."""
        start = 0
        while (slash := key.find("/", start)) >= 0:
            if key[:start] in self.bases:
                return key[start:slash]
            start = slash + 1
        return ""


def find_classes(
    root: SourcePath,
    bases: Collection[str],
    samples: Sequence[str],
    archives: Sequence[str],
    folders: Mapping[str, bool],
    label_map: LabelMap | None,
    strict: bool,
) -> Classes:
    """`folders` tells of each folder, named with a final slash, whether it leads to a store.

    An empty class counts, as in torchvision, so that it shifts no later label.
    """
    folder_of = Classes(bases).folder_of
    filled = {folder_of(f"{folder}/") for folder in {key.rpartition("/")[0] for key in samples}}
    in_use = filled | set(map(folder_of, archives))
    _refuse_splits(root, in_use - {""})
    if not (names := filled - {""}):
        return Classes(bases)
    with_stores = {folder_of(folder) for folder, has_store in folders.items() if has_store}
    if empty := set(map(folder_of, folders)) - in_use - with_stores - {""}:
        doubt = f"These class folders hold no samples: {abridge(sorted(empty))}."
        warn_or_refuse(doubt, strict=strict)
    logger.info("Class folders (%d): %s.", len(names | empty), abridge(sorted(names | empty)))
    if label_map:
        return Classes(bases, {name: label_map.look_up(name, f"{name}/") for name in sorted(names)})
    return Classes(bases, {name: label for label, name in enumerate(sorted(names | empty))})


def _refuse_splits(root: SourcePath, folders: set[str]) -> None:
    splits = sorted(filter(_SPLIT_NAME.fullmatch, folders))
    # One such name among others is a class: many datasets have pictures of trains.
    if len(splits) > 1 or (splits and len(folders) == 1):
        raise SourceError(
            f"{root} holds {' and '.join(f'{name}/' for name in splits)}, which look like splits, "
            "not classes. Which one is meant? Name it in `split`, or give it as the source. "
            "To use several, give them as a list."
        )


def refuse_mixed_splits(root: SourcePath, paths: Iterable[str]) -> None:
    """A dataset on the hub keeps all its splits' Parquet files, named anywhere in their paths."""
    words = (filter(_SPLIT_NAME.fullmatch, re.split(r"[-._/0-9]", path)) for path in paths)
    if len(splits := sorted({"/".join(dict.fromkeys(found)) for found in words} - {""})) > 1:
        raise SourceError(
            f"{root} holds the files of the splits {' and '.join(splits)}. Name those "
            "that are meant by their folder, or with a pattern such as `**/train-*.parquet`."
        )
