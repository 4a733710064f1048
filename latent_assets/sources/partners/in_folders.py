"""This module finds each loose sample's partner by its name, in a folder of images.

A partner belongs to the sample whose path ends in the partner's, apart from their extensions and
the recipe's `suffix`. So the folder may repeat the samples' subfolders, or may be flat.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from latent_assets.errors import SourceError, abridge
from latent_assets.sources.partners.files import PartnerFiles
from latent_assets.sources.paths import SourcePath, root_prefix

_NUMBER = re.compile(r"_\d+$")


def prefix_in_source(root: SourcePath, folder: SourcePath) -> str | None:
    """Return how the keys of the files in a folder begin, or None if it lies outside the source."""
    if root.parts[0] != folder.parts[0]:
        return None
    for outer, inner in ((root, folder), (root.resolve(), folder.resolve())):
        if root_prefix(inner).startswith(root_prefix(outer)):
            return root_prefix(inner).removeprefix(root_prefix(outer))
    return None


def pair_by_name(
    root: SourcePath, keys: Collection[str], folder: SourcePath, images: Sequence[str], suffix: str
) -> PartnerFiles:
    """Pair the samples below `root` with the `images` below `folder`. Raise if none matches."""
    by_stem = defaultdict(list)
    for image in images:
        by_stem[_stem(image)].append(image)
    stems = _matching_stems(root_prefix(root), keys, by_stem, suffix)
    if not stems:
        raise SourceError(_nothing_matches(folder, keys, images, suffix))
    claims = defaultdict(list)
    for key, stem in stems.items():
        claims[stem].append(key)
    # A missing partner is named with as many of the sample's folders as the others have.
    first_key, first_stem = next(iter(stems.items()))
    skipped = max(first_key.count("/") - first_stem.count("/"), 0)
    by_key, problems = {}, {}
    for key in keys:
        if key not in stems:
            expected = _stem(key).split("/", skipped)[-1] + suffix
            problems[key] = f"there is no image {expected}.* in {folder}"
        elif len(found := by_stem[stems[key]]) > 1:
            problems[key] = f"{folder} has both {found[0]} and {found[1]}, so remove one"
        elif rival := _rival(key, stems[key], claims[stems[key]]):
            problems[key] = f"{found[0]} in {folder} fits {rival} too, so repeat the folders there"
        else:
            by_key[key] = found[0]
    further = _numbered_like(by_stem, claims, suffix)
    origin = f"{folder}, as *{suffix}" if suffix else str(folder)
    return PartnerFiles(
        folder, by_key, problems, origin, further, _beside_namesakes(by_stem, suffix)
    )


def _beside_namesakes(by_stem: Mapping[str, list[str]], suffix: str) -> list[str]:
    """Return the images that add the suffix to another's name, as `a_mask.png` does to `a.jpg`."""
    if not suffix:
        return []
    names = {*by_stem, *chain.from_iterable(by_stem.values())}
    return [image for name in names for image in by_stem.get(name + suffix, ())]


def _matching_stems(
    top: str, keys: Collection[str], stems: Collection[str], suffix: str
) -> dict[str, str]:
    """Return the longest stem in which each sample's whole path ends, by the sample's key."""
    depths = sorted({stem.count("/") + 1 for stem in stems}, reverse=True)
    found = {}
    for key in keys:
        names = (top + key).split("/")
        endings = ("/".join(names[-depth:]) for depth in depths)
        # Some tools keep the sample's extension, and call the mask of `a.jpg` `a.jpg.png`.
        wanted = (stem + suffix for ending in endings for stem in (_stem(ending), ending))
        if match := next((stem for stem in wanted if stem in stems), None):
            found[key] = match
    return found


def _rival(key: str, stem: str, claimants: Sequence[str]) -> str | None:
    """Return a sample in another folder that the partner fits, unless it has all of the key."""
    if stem.count("/") >= key.count("/"):
        return None
    folder = key.rpartition("/")[0]
    return next((other for other in claimants if other.rpartition("/")[0] != folder), None)


def _numbered_like(
    by_stem: Mapping[str, list[str]], matched: Collection[str], suffix: str
) -> list[str]:
    """Return the unmatched images that add a number to a sample's stem, as `cat_2.png` does."""
    if suffix and not _NUMBER.fullmatch(suffix):
        return []
    unmatched = (stem for stem in by_stem if stem not in matched)
    return [by_stem[stem][0] for stem in unmatched if _NUMBER.sub("", stem) + suffix in matched]


def _nothing_matches(
    folder: SourcePath, keys: Collection[str], images: Sequence[str], suffix: str
) -> str:
    key = min(keys)
    stem = _stem(key).rpartition("/")[2]
    fault = f"no image in {folder} matches a sample, as {stem}{suffix}.png would match {key}."
    if not images:
        return f"{fault} The folder holds no other images."
    names = (_stem(image).rpartition("/")[2] for image in images)
    additions = (name.removeprefix(stem) for name in names if name.startswith(stem))
    addition = min((text for text in additions if not text[:1].isalnum()), default=suffix)
    fix = "Check `folder` and `suffix`." if addition == suffix else f"Set `suffix: '{addition}'`."
    return f"{fault} The folder holds {abridge(images, 3)}. {fix}"


def _stem(path: str) -> str:
    return path.rpartition(".")[0]
