"""A REPA dataset: cropped images in one folder, and their moments in another."""

import os
from collections.abc import Collection, Iterator, Sequence

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.remote import is_url
from latent_assets.sources.contract import Sample
from latent_assets.sources.locations import Location
from latent_assets.sources.names import IMAGES, NPY_FILES, FileTypes
from latent_assets.sources.origin import SourceContext
from latent_assets.sources.separate_files import SeparateFiles
from latent_assets.sources.stamps import Stamp, stamp_files

CROPS = "images"
MOMENTS = "vae-sd"
REPA_VAES = ("sd-vae-ft-mse", "sd-vae-ft-ema")
CONTENT = FileTypes("images or moments", IMAGES.suffixes + NPY_FILES.suffixes)


class PairedFiles(SeparateFiles):
    def __init__(self, origin: SourceContext, keys: Sequence[str]) -> None:
        super().__init__(origin.root, [*keys, *filter(None, map(origin.partners.get, keys))])
        self._origin = origin
        self._keys = keys

    def label(self, key: str) -> int:
        return self._origin.classes.label(key)

    def caption(self, key: str) -> str | None:
        return None

    def _stamp_of(self, statuses: bytes) -> Stamp:
        return stamp_files(self._names, statuses, self._origin.classes.labels(self._keys))

    def _samples(self) -> Iterator[Sample]:
        share, is_remote = 1 / max(len(self._keys), 1), is_url(self._folder)
        for key in self._keys:
            stamp = self._sample_stamp(key, self._statuses)
            if partner := self._origin.partners.get(key):
                yield Sample(key, self._file(key), share, self._file(partner), stamp, is_remote)
            else:
                yield Sample(key, _refuse_alone, share, stamp=stamp)

    def _files_of(self, key: str) -> Sequence[str]:
        return [key, partner] if (partner := self._origin.partners.get(key)) else [key]


def are_datasets(locations: Sequence[Location], content: FileTypes) -> bool:
    """Whether the locations are REPA datasets, as all of them must be or none."""
    if content not in (IMAGES, NPY_FILES):
        return False
    found = [location.name for location in locations if _is_dataset(location)]
    if found and len(found) < len(locations):
        raise SourceError(
            f"{found[0]} is a REPA dataset, whose moments are reused, but other parts of the "
            f"source are not. To encode its images like the others, name {found[0] / CROPS}."
        )
    return bool(found)


def both_sets(location: Location) -> Location:
    return location._replace(paths=[location.root / CROPS, location.root / MOMENTS])


def pair(files: Sequence[str], bases: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The samples' keys, and each image's moments. A file that is alone is a sample, to reject.

    Pairs go by name: by position, one missing file would shift every later pair.
    """
    images, moments = _by_item(files, bases, CROPS), _by_item(files, bases, MOMENTS)
    partners = {key: moments.pop(item) for item, key in images.items() if item in moments}
    return [*images.values(), *moments.values()], partners


def _by_item(files: Sequence[str], bases: Collection[str], folder: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for base in sorted(bases):
        prefix = f"{base}{folder}/"
        for key in (key for key in files if key.startswith(prefix)):
            stem = os.path.splitext(key.removeprefix(prefix))[0].replace("img-mean-std-", "img")
            if (rival := found.setdefault(base + stem, key)) != key:
                raise SourceError(f"{rival} and {key} stand for the same sample. Remove one.")
    return found


def _is_dataset(location: Location) -> bool:
    is_whole_folder = location.paths == [location.root]
    return is_whole_folder and all((location.root / name).is_dir() for name in (CROPS, MOMENTS))


def _refuse_alone() -> bytes:
    raise UnreadableError(f"it has no partner: a sample needs a file in {CROPS} and in {MOMENTS}")
