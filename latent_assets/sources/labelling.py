"""Decides where the labels of loose files come from."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from latent_assets.errors import SourceError
from latent_assets.sources.classes import Classes, find_classes
from latent_assets.sources.contract import size_problem
from latent_assets.sources.keys import place_of
from latent_assets.sources.labels import DATASET_JSON, listed_labels
from latent_assets.sources.names import NUMBERED
from latent_assets.sources.origin import SourceOptions
from latent_assets.sources.remote_paths import SourcePath
from latent_assets.sources.repa import CROPS, MOMENTS
from latent_assets.sources.side_files import open_side_file
from latent_assets.strictness import warn_or_refuse

logger = logging.getLogger(__name__)


class Labeller:
    """`bases` are the locations' own roots, as prefixes of keys."""

    def __init__(
        self, root: SourcePath, bases: Collection[str], split: str | None, rules: SourceOptions
    ) -> None:
        self._root = root
        self._bases = sorted(bases)
        self._split = Path(split or "").parts
        self._label_map = rules.label_map
        self._strict = rules.strict

    def of_files(
        self, samples: Sequence[str], archives: Sequence[str], folders: Mapping[str, bool]
    ) -> Classes:
        """From each location's `dataset.json`, or else from its class folders."""
        by_key: dict[str, int] = {}
        with_classes, numbered = set(), _numbered_bases(samples)
        for base in self._bases:
            if listed := self._listed(base) or self._listed_above_split(base):
                by_key |= listed
            elif base in numbered:
                self._warn_of_no_list(base)
            else:
                with_classes.add(base)
        classes = find_classes(
            self._root, with_classes, samples, archives, folders, self._label_map, self._strict
        )
        return replace(classes, by_key=by_key)

    def of_pairs(self, partners: Mapping[str, str]) -> Classes:
        """By the images' keys. Each half of a REPA dataset has its own `dataset.json`."""
        by_key: dict[str, int] = {}
        for base in self._bases:
            of_images, of_moments = (self._listed(f"{base}{half}/") for half in (CROPS, MOMENTS))
            paired = {k: of_moments[m] for k, m in partners.items() if m in of_moments}
            # The files' names are only positions, so these lists are all that ties the halves.
            differ = any(of_images.get(key, label) != label for key, label in paired.items())
            if of_images and of_moments and (differ or len(of_images) != len(of_moments)):
                dataset = place_of(self._root, base)
                raise SourceError(
                    f"{CROPS} and {MOMENTS} in {dataset} list other labels in their "
                    f"{DATASET_JSON}, so the moments are not those of these images. "
                    f"To encode the images anew, name {dataset / CROPS}."
                )
            if not (of_images or of_moments):
                self._warn_of_no_list(f"{base}{MOMENTS}")
            by_key |= paired or of_images
        return Classes(bases=(), by_key=by_key)

    def _listed(self, folder: str) -> dict[str, int]:
        return {
            folder + name: label for name, label in self._read(place_of(self._root, folder)).items()
        }

    def _listed_above_split(self, base: str) -> dict[str, int]:
        if not self._split:
            return {}
        prefix = "/".join([*self._split, ""])
        try:
            listed = self._read(place_of(self._root, base).parents[len(self._split) - 1])
        except SourceError as error:  # outside the split, it may well be about something else
            logger.warning("Passed over: %s", error)
            return {}
        return {base + k.removeprefix(prefix): n for k, n in listed.items() if k.startswith(prefix)}

    def _read(self, folder: SourcePath) -> dict[str, int]:
        path = folder / DATASET_JSON
        if not path.exists() or path.is_dir():
            return {}
        with open_side_file(path) as file:
            if problem := size_problem(file.seek(0, os.SEEK_END)):
                raise SourceError(f"cannot read the labels in {path}: {problem}.")
            file.seek(0)
            return listed_labels(file.read(), str(path), self._label_map)

    def _warn_of_no_list(self, folder: str) -> None:
        if not (path := place_of(self._root, folder) / DATASET_JSON).exists():
            doubt = f"{path} is missing, so there are no labels. Was that cache finished?"
            warn_or_refuse(doubt, strict=self._strict)


def _numbered_bases(samples: Sequence[str]) -> set[str]:
    """The prefixes below which files are numbered. Most keys are spared the slower pattern."""
    matches = (NUMBERED.search(key) for key in samples if "/img" in key)
    return {match.string[: match.start()] for match in matches if match}
