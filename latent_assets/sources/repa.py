"""This module reads a REPA dataset, with cropped images in one folder and moments in another."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import Findings, Sample, return_or_raise
from latent_assets.sources.file_types import IMAGES, NPY_FILES, FileTypes
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.labels.finding import LabelFinder
from latent_assets.sources.labels.parsing import DATASET_JSON
from latent_assets.sources.loose import LooseFiles, Statuses
from latent_assets.sources.paths import join_key
from latent_assets.sources.patterns import SourcePart
from latent_assets.sources.stamps import Stamp, stamp_files, stamp_sample, statuses_of

CROPS = "images"
MOMENTS = "vae-sd"
REPA_VAES = ("sd-vae-ft-mse", "sd-vae-ft-ema")
FILE_TYPES = FileTypes("images or moments", IMAGES.suffixes + NPY_FILES.suffixes)

_NO_PARTNER = f"it has no partner: a sample needs a file in {CROPS} and in {MOMENTS}"


class PairedFiles(LooseFiles):
    """In this shard, each sample is an image, and its partner is the file of its moments."""

    def __init__(self, context: SourceContext, keys: Sequence[str]) -> None:
        super().__init__(context, keys)
        self._files += filter(None, map(context.partners.get, keys))

    def stamp(self) -> Stamp:
        statuses = statuses_of(self._context.root, self._files)
        return stamp_files(self._files, statuses, self._context.classes.labels(self._keys))

    def findings(self) -> Findings:
        return Findings()

    def _samples(self, is_remote: bool) -> Iterator[Sample]:
        share = 1 / max(len(self._keys), 1)
        for key in self._keys:
            stamp = self._sample_stamp(key, self._statuses)
            if partner := self._context.partners.get(key):
                image, moments = self._source_file(key), self._source_file(partner)
                yield Sample(key, image, share, moments, stamp, is_remote)
            else:
                reject = partial(return_or_raise, UnreadableError(_NO_PARTNER))
                yield Sample(key, reject, share, stamp=stamp)

    def _sample_stamp(self, key: str, statuses: Statuses) -> str:
        partner = self._context.partners.get(key)
        return stamp_sample(statuses[key] + (statuses[partner] if partner else b""))


def are_datasets(parts: Sequence[SourcePart], sample_types: FileTypes) -> bool:
    """Tell whether the source's parts are REPA datasets. Raise if only some of them are."""
    if sample_types not in (IMAGES, NPY_FILES):
        return False
    found = [
        part.name
        for part in parts
        if part.is_whole_folder and all(half.is_dir() for half in both_halves(part).paths)
    ]
    if found and len(found) < len(parts):
        raise SourceError(
            f"{found[0]} is a REPA dataset, whose moments are reused, but other parts of the "
            f"source are not. To encode its images like the others, name {found[0] / CROPS}."
        )
    return bool(found)


def both_halves(part: SourcePart) -> SourcePart:
    """Narrow a dataset to its folder of images and its folder of moments."""
    return part._replace(paths=[part.root / CROPS, part.root / MOMENTS])


def pair_files(files: Sequence[str], bases: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the samples' keys, and the file of moments for each image that has one.

    A file without a partner is a sample too, so that it is rejected with a reason. The files are
    paired by name, because by position one missing file would shift every later pair.
    """
    images, moments = _keys_by_stem(files, bases, CROPS), _keys_by_stem(files, bases, MOMENTS)
    partners = {key: moments.pop(stem) for stem, key in images.items() if stem in moments}
    return [*images.values(), *moments.values()], partners


def find_labels(finder: LabelFinder, partners: Mapping[str, str]) -> Classes:
    """Return the images' labels. Each half of a dataset has a `dataset.json` of its own."""
    by_key: dict[str, int] = {}
    for base in finder.bases if finder.context.rules.labels else ():
        of_images, of_moments = (finder.listed_in(f"{base}{half}/") for half in (CROPS, MOMENTS))
        paired = {key: of_moments[file] for key, file in partners.items() if file in of_moments}
        # The file names are mere indices, so only the labels can show that the two halves match.
        differ = any(of_images.get(key, label) != label for key, label in paired.items())
        if of_images and of_moments and (differ or len(of_images) != len(of_moments)):
            dataset = join_key(finder.context.root, base)
            raise SourceError(
                f"{CROPS} and {MOMENTS} in {dataset} list other labels in their "
                f"{DATASET_JSON}, so the moments are not those of these images. "
                f"To encode the images anew, name {dataset / CROPS}."
            )
        if not (of_images or of_moments):
            finder.note_if_list_is_missing(f"{base}{MOMENTS}")
        by_key |= paired or of_images
    if by_key:
        finder.origin = DATASET_JSON
    return Classes(bases=(), by_key=by_key)


def _keys_by_stem(files: Sequence[str], bases: Sequence[str], half: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for base in bases:
        prefix = f"{base}{half}/"
        for key in (key for key in files if key.startswith(prefix)):
            stem = os.path.splitext(key.removeprefix(prefix))[0].replace("img-mean-std-", "img")
            if (other := found.setdefault(base + stem, key)) != key:
                raise SourceError(f"{other} and {key} stand for the same sample. Remove one.")
    return found
