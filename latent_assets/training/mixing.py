"""`mix` joins datasets into one, with one set of classes, one set of columns and one scaling."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import PurePosixPath
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import abridge, get_logger
from latent_assets.statistics import ChannelStats
from latent_assets.store import Column
from latent_assets.training.columns import LOSS_MASK, MOMENTS, Columns, require_one_of
from latent_assets.training.latents import LatentTransform
from latent_assets.training.selection import SelectableDataset
from latent_assets.training.store_reader import StoreReader
from latent_assets.training.subsets import LatentSubset
from latent_assets.training.weights import Weights

logger = get_logger(__name__)

Labels = Literal["by_name", "as_stored"]
_Class = tuple[str, int]
"""A class is known by its name, and by how many earlier classes of its store have that name."""

# With other values of these settings, one model still gives values of the same meaning.
_SETTINGS_THAT_MAY_DIFFER = frozenset(
    [
        "arguments",
        "attention",
        "cast_pixels_first",
        "code_version",
        "max_length",
        "padded",
        "pixels",
    ]
)


def mix(
    datasets: Iterable[SelectableDataset],
    weights: Iterable[float] | None = None,
    *,
    labels: Labels = "by_name",
) -> LatentSubset:
    """Join datasets whose latents are from one VAE.

    The mixture has every item of every dataset, and the columns that all of them have. An item's
    field `dataset` is its dataset's place in `datasets`. With `normalize="channel"`, all items are
    scaled alike, by the stores' statistics in the proportions in which the items are drawn.

    Args:
        datasets: `LatentDataset`s, subsets or mixtures, with the same `normalize`, `target_std`
            and `latents`. They are not changed.
        weights: Each dataset's share of a `LatentLoader`'s draws, at any scale. An epoch has as
            many draws as the mixture has items. The default draws each item once in an epoch.
        labels: "by_name" gives classes of one name one label. The first dataset's classes keep
            their labels, and new names follow. "as_stored" leaves all labels as they are.

    Raises:
        TypeError: One of the datasets is of another type.
        ValueError: The datasets differ in their VAE, in an encoder or in their scaling, or the
            weights do not fit them.

    Example:
        >>> photos, art = la.LatentDataset("photos.zarr"), la.LatentDataset("art.zarr")
        >>> loader = la.LatentLoader(la.mix([photos, art], weights=[0.9, 0.1]), batch_size=64)
    """
    require_one_of("labels", labels, get_args(Labels))
    parts = _as_subsets(datasets)
    joined_weights = _joined_weights(parts, weights)
    members = [dataset for part in parts for dataset in part.datasets]
    places = [place for place, part in enumerate(parts) for _ in part.datasets]
    starts = np.cumsum([0, *(sum(map(len, part.datasets)) for part in parts)])
    indices = np.concatenate([part.indices + starts[n] for n, part in enumerate(parts)])

    readers = [member.store_reader for member in members]
    transform = _common_transform(readers)
    columns = _shared_columns(readers)
    if labels == "by_name":
        classes, united_labels = _unite_classes(readers)
    else:
        classes, united_labels = _stored_classes(readers), [reader.labels for reader in readers]
    statistics = _joined_statistics(readers, LatentSubset(members, indices, joined_weights))
    transform = transform.with_statistics(statistics)
    mixed = [
        member.with_reader(
            columns=columns[n],
            transform=transform,
            statistics=statistics,
            labels=united_labels[n],
            classes=classes,
            place_in_mixture=places[n],
        )
        for n, member in enumerate(members)
    ]
    return LatentSubset(mixed, indices, joined_weights)


def _as_subsets(datasets: Iterable[SelectableDataset]) -> list[LatentSubset]:
    if isinstance(datasets, SelectableDataset | str | Mapping):
        raise TypeError(
            f"mix takes a list of datasets, not a {type(datasets).__name__}. Write mix([a, b])."
        )
    parts = []
    for place, dataset in enumerate(datasets):
        if not isinstance(dataset, SelectableDataset):
            raise TypeError(
                f"dataset {place} is a {type(dataset).__name__}, but mix takes LatentDatasets, and "
                "what their `select`, `split` and slices give. Open a store with "
                "LatentDataset(path), and put any wrapper around the mixture."
            )
        parts.append(dataset.as_subset())
    if not any(map(len, parts)):
        raise ValueError("mix was given no samples. Give at least one dataset that has some.")
    return parts


def _joined_weights(parts: list[LatentSubset], given: Iterable[float] | None) -> Weights | None:
    if given is None:
        if all(part.weights is None for part in parts):
            return None
        weights = [float(len(part)) for part in parts]
    else:
        weights = _checked_weights(given, len(parts))
    own = [part.weights or Weights.equal(len(part)) for part in parts]
    for place, weight in enumerate(weights):
        if weight and not any(own[place].shares()):
            raise ValueError(
                f"dataset {place} has the weight {weight:g}, but no sample that can be drawn. "
                "Leave that dataset out, or give it the weight 0."
            )
    return Weights.joined(own, weights)


def _checked_weights(given: Any, count: int) -> list[float]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    is_listed = isinstance(listed, Iterable) and not isinstance(listed, Mapping)
    weights = list(listed) if is_listed else []
    are_numbers = all(isinstance(weight, Real) for weight in weights)
    numbers = list(map(float, weights)) if are_numbers else []
    if len(numbers) != count or not (0 < sum(numbers) < math.inf and min(numbers) >= 0):
        raise ValueError(
            f"weights is {given!r}, but takes a list with a number for each of the {count} "
            "datasets. No weight may be negative, and at least one must be positive."
        )
    return numbers


def _common_transform(readers: list[StoreReader]) -> LatentTransform:
    """Return the transform that suits all readers, or raise if their latents cannot be mixed."""
    vaes = {reader: reader.columns.vae for reader in readers if reader.columns.vae}
    if without_vae := [reader for reader in readers if reader not in vaes]:
        return without_vae[0].transform  # The mixture leaves the others' moments out.
    # An imported store has no digest of its VAE's weights, so it is not the one to compare with.
    first = min(readers, key=lambda reader: vaes[reader].is_imported)
    for reader in readers:
        if vaes[reader].is_of_video != vaes[first].is_of_video:
            raise ValueError(
                f"only one of {first.store.path} and {reader.store.path} holds video clips, whose "
                "latents have an axis for the frames. Encode the images with the section `video` "
                "too, which makes each a clip of one frame."
            )
        _require_same_model("latents", first, reader, vaes[first], vaes[reader])
        _require_same_scaling(first, reader)
    return readers[0].transform


def _require_same_model(
    what: str, first: StoreReader, other: StoreReader, ours: Column, theirs: Column
) -> None:
    """Raise unless one model computed both columns."""
    settings = [column.settings.get("model", {}) for column in (ours, theirs)]
    names = [str(column.conventions.get("model")) for column in (ours, theirs)]
    if not all(settings):
        settings = [_declared_settings(column) for column in (ours, theirs)]
    keys = (settings[0].keys() | settings[1].keys()) - _SETTINGS_THAT_MAY_DIFFER
    different = sorted(key for key in keys if settings[0].get(key) != settings[1].get(key))
    if different:
        if different == ["output"]:
            outputs = (each.get("output", "patches") for each in settings)
            different = [f"output ({' and '.join(outputs)})"]
        fix = "Encode both stores with one VAE"
        if what != "latents":
            fix = "Encode both stores with one encoder, or leave the column out with `columns`"
        raise ValueError(
            f"the {what} of {first.store.path} are from {names[0]}, but those of "
            f"{other.store.path} are from {names[1]}. The models differ in their "
            f"{' and '.join(different)}, so their values cannot be mixed. {fix}."
        )
    attention = [column.conventions.get("attention") for column in (ours, theirs)]
    if attention[0] != attention[1]:
        logger.warning(
            "%s was encoded with attention: %s, and %s with attention: %s, so one image would "
            "have other latents in each. To avoid that, give both recipes the same vae.attention.",
            *(first.store.path, attention[0], other.store.path, attention[1]),
        )


def _declared_settings(column: Column) -> dict[str, object]:
    """Return what can be compared with an imported column, which has no digest of the weights."""
    known = column.conventions
    settings = {key: known.get(key) for key in ("pixel_range", "latent_channels", "downsampling")}
    return settings | {"name": PurePosixPath(known.get("model", "")).name}


def _require_same_scaling(first: StoreReader, other: StoreReader) -> None:
    for name, ours in first.transform.settings.items():
        if (theirs := other.transform.settings.get(name)) != ours:
            raise ValueError(
                f"{name} is {ours!r} for {first.store.path}, but {theirs!r} for "
                f"{other.store.path}. A mixture scales all its latents alike, so give the datasets "
                "the same options, and their recipes the same scaling."
            )


def _shared_columns(readers: list[StoreReader]) -> list[Columns]:
    """Return each reader's columns without those that another lacks, and in one common type."""
    first = readers[0]
    dtypes = {}
    for role in dict.fromkeys(role for reader in readers for role in reader.columns.by_role):
        if lacking := [r for r in readers if role not in r.columns.by_role]:
            logger.warning(
                "The mixture leaves out the column %s, because the dataset of %s does not have it. "
                "To avoid this warning, give the datasets the same `columns`.",
                *(role, lacking[0].store.path),
            )
            continue
        chosen = [reader.columns.by_role[role] for reader in readers]
        if role not in (MOMENTS, LOSS_MASK):
            for reader, column in zip(readers[1:], chosen[1:], strict=True):
                _require_same_model(f"rows {role}", first, reader, chosen[0].stored, column.stored)
        dtypes[role] = np.result_type(*(column.dtype for column in chosen)).name
    if not dtypes and any(reader.columns.by_role for reader in readers):
        found = (f"{r.store.title} has {abridge(r.columns.by_role) or 'none'}" for r in readers)
        raise ValueError(f"the datasets have no column in common: {abridge(found, 3, '; ')}.")
    shared = []
    for reader in readers:
        own = reader.columns.by_role
        by_role = {role: own[role]._replace(dtype=dtype) for role, dtype in dtypes.items()}
        shared.append(reader.columns._replace(by_role=by_role))
    return shared


def _unite_classes(readers: list[StoreReader]) -> tuple[list[str], list[NDArray[np.int64]]]:
    """Return the mixture's class names, and each reader's labels in the mixture's numbers."""
    # Many subsets of one dataset, such as one for each class, share their array of labels.
    distinct = {(id(reader.labels), id(reader.classes)): reader for reader in readers}
    labelled = [reader for reader in distinct.values() if reader.labels.max() >= 0]
    unnamed = {str(reader.store.path): None for reader in labelled if not reader.classes}
    if len(unnamed) == 1 and not any(reader.classes for reader in labelled):
        return [], [reader.labels for reader in readers]
    if unnamed:
        logger.warning(
            "The labels of %s have no names, so the mixture takes them for classes of their own, "
            "and numbers them anew. If a number means the same in all the stores, give mix "
            "labels='as_stored'.",
            abridge(unnamed),
        )
    label_of: dict[_Class, int] = {}
    united = {key: _renumbered(reader, label_of) for key, reader in distinct.items()}
    names = [name for name, _ in label_of]
    return names, [united[id(reader.labels), id(reader.classes)] for reader in readers]


def _renumbered(reader: StoreReader, label_of: dict[_Class, int]) -> NDArray[np.int64]:
    """Return the reader's labels as `label_of` numbers them, after adding its new classes there."""
    # The whole store's classes count, so that all its subsets agree on the numbers.
    stored = np.union1d(reader.labels[reader.labels >= 0], np.arange(len(reader.classes)))
    new, seen = [], Counter[str]()
    for label in stored.tolist():
        is_named = label < len(reader.classes)
        name = reader.classes[label] if is_named else f"{reader.store.path}:{label}"
        new.append(label_of.setdefault((name, seen[name]), len(label_of)))
        seen[name] += 1
    if new == stored.tolist():
        return reader.labels
    places = np.searchsorted(stored, reader.labels)
    return np.where(reader.labels < 0, reader.labels, np.array(new)[places])


def _stored_classes(readers: list[StoreReader]) -> list[str]:
    """Return the class names if the stores that have any agree on them, and otherwise none."""
    lists = {tuple(reader.classes) for reader in readers if reader.classes}
    return list(lists.pop()) if len(lists) == 1 else []


def _joined_statistics(
    readers: Sequence[StoreReader], mixture: LatentSubset
) -> dict[str, ChannelStats]:
    """Return the statistics of an epoch's draws. A store's statistics stand in for a subset's."""
    draws = None if mixture.weights is None else mixture.weights.chances() * len(mixture)
    counts = np.bincount(mixture.locate()[0], draws, minlength=len(readers))
    parts: dict[str, list[ChannelStats]] = defaultdict(list)
    repeats: dict[str, list[float]] = defaultdict(list)
    for reader, count in zip(readers, counts.tolist(), strict=True):
        store = reader.store
        # A store's statistics include the mirrored rows, but a draw has only one orientation.
        orientations = Counter(column.statistics for column in store.snapshot.columns)
        for role, name in reader.columns.statistics_names(store).items():
            parts[role].append(store.stats(name))
            repeats[role].append(count / (len(store) * orientations[name]))
    return {
        role: ChannelStats.of_mixture(found, repeats[role])
        for role, found in parts.items()
        if len(found) == len(readers)
    }
