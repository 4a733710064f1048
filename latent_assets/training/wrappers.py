"""This module unwraps `Subset`, `ConcatDataset` and a user's wrappers to find the stores inside.

The sampler and the loader learn here which indices can share a batch, and what identifies a dataset
in a saved state. The loader also reads its batches here. `_members_of` knows the kinds of wrapper.
"""

from collections.abc import Mapping
from contextvars import copy_context
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset

from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.training.collation import Batch
from latent_assets.training.dataset import LatentDataset
from latent_assets.training.noise import CURRENT_DRAWS, Draws
from latent_assets.training.subsets import LatentSubset, read_items
from latent_assets.training.weights import Weights

# These wrappers do not modify items, so the loader bypasses them and reads whole batches.
_TRANSPARENT_WRAPPERS = (Subset, ConcatDataset)


def nested_datasets(dataset: Any) -> list[Any]:
    """Return the dataset, followed by those inside it at any depth."""
    return [dataset, *(one for inner in _inner_datasets(dataset) for one in nested_datasets(inner))]


def identity_of(dataset: Any) -> str:
    """Return a text that is equal for two datasets with the same keys, order and seeds."""
    parts = []
    for one in nested_datasets(dataset):
        if isinstance(one, Subset):
            parts.append(f"subset {digest_bytes(np.asarray(one.indices, np.int64).tobytes())}")
        elif hasattr(one, "identity"):
            parts.append(one.identity())
    return "; ".join(filter(None, parts))


def contents_of(dataset: Any) -> str:
    """Return a digest of the source files behind all the stores in a dataset."""
    stores = [one.store for one in _latent_datasets(dataset)]
    return digest_json([[shard.content for shard in store.snapshot.shards] for store in stores])


def buckets_of(dataset: Any, batch_size: int) -> NDArray[np.int64] | None:
    """Return a number for each index, equal for those that can share a batch, or None if all can.

    The numbers decide the order of the batches and enter a saved state, so they must never change.
    """
    sizes = _size_numbers(dataset)
    layouts = _layout_numbers(dataset) if batch_size > 1 else None
    if sizes is None or layouts is None:
        return layouts if sizes is None else sizes
    distinct, ranks = np.unique(sizes, return_inverse=True)
    both: NDArray[np.int64] = ranks * (layouts.max() + 1) + layouts
    return both if len(np.unique(both)) > len(distinct) else sizes


def batch_sizes_of(dataset: Any, default: int, by_frames: Mapping[int, int]) -> NDArray[np.int64]:
    """Return each index's batch size, which `by_frames` gives for clips of some lengths."""
    datasets, owners, indices = _map_rows(dataset, through_any_wrapper=True)
    sizes, lengths = np.full(len(indices), default), set[int]()
    for owner, one in enumerate(datasets):
        if not isinstance(one, LatentDataset) or one.store_reader.metadata.clip_frames is None:
            continue
        reader, places = one.store_reader, np.flatnonzero(owners == owner)
        frames = one.store_reader.metadata.clip_frames[reader.repeats.rows_of(indices[places])]
        lengths |= {1, *one.store.snapshot.recipe["video"]["frames"]}
        for length, size in by_frames.items():
            sizes[places[frames == length]] = size
    if not lengths:
        raise ValueError(
            "batch_size_by_frames is given, but the loader finds no video clips in the dataset. "
            "Leave it out, or give a wrapper the same rows as the dataset that it wraps."
        )
    if unknown := by_frames.keys() - lengths:
        raise ValueError(
            f"batch_size_by_frames has the length {min(unknown)}, but the recipe's clips have "
            f"{sorted(lengths)} frames. Count the frames of the video, not those of the latents."
        )
    return sizes


def weights_of(dataset: Any) -> Weights | None:
    """Return the weights of the indices, or None if the dataset holds no weighted mixture."""
    if isinstance(dataset, LatentSubset):
        return dataset.weights
    if all(weights_of(inner) is None for inner in _inner_datasets(dataset)):
        return None
    members, selection = _members_of(dataset)
    found = [weights_of(member) for member in members]
    if not any(found):
        raise ValueError(
            f"a {type(dataset).__name__} wraps a mixture with weights, but does not have that "
            "mixture's rows, so the weights cannot be followed. Give the wrapper the same rows, "
            "or leave the weights out."
        )
    parts = [own or Weights.equal(len(one)) for own, one in zip(found, members, strict=True)]
    return Weights.joined(parts, list(map(len, members))).take(selection)


class BatchRequest(NamedTuple):
    """A request holds all that decides a batch, so a worker needs no state of its own."""

    indices: NDArray[np.int64]
    draws: Draws


class BatchReader(Dataset[Batch | list[Any]]):
    """A `LatentLoader` indexes this dataset with a request, and gets that batch or its items."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._map = datasets, owners, rows = _map_rows(dataset, through_any_wrapper=False)
        # For each index, `_repeats` counts the lower indices that may have the same key.
        if not all(map(_reads_batches, datasets)):
            self._repeats = np.arange(len(rows))  # A wrapper may map any of its indices to one key.
        elif len(_latent_datasets(dataset)) == 1:
            self._repeats = _earlier_occurrences(rows)
        else:
            starts = np.cumsum([0, *map(len, datasets)])
            hashes = np.concatenate([one.key_hashes() for one in datasets])
            self._repeats = _earlier_occurrences(hashes[starts[owners] + rows])

    def draw_numbers(self, order: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return a number for each of an epoch's indices, which no other draw of its key has."""
        return (_earlier_occurrences(order) << 32) + self._repeats[order]

    def __getitem__(self, request: BatchRequest) -> Batch | list[Any]:
        rows, draws, context = self._map.rows[request.indices], request.draws, copy_context()
        first, *others = self._map.datasets
        if not others and _reads_batches(first):
            context.run(CURRENT_DRAWS.set, draws)
            batches: list[Batch] = context.run(first.read_batches, rows)
            return batches[0] if len(batches) == 1 else [one.items()[0] for one in batches]
        owners = self._map.owners[request.indices]
        items: list[Any] = [None] * len(rows)
        for owner in set(owners.tolist()):
            dataset, places = self._map.datasets[owner], np.flatnonzero(owners == owner)
            for group in [places] if _reads_batches(dataset) else places[:, None]:
                context.run(CURRENT_DRAWS.set, draws._replace(numbers=draws.numbers[group]))
                found = context.run(read_items, dataset, rows[group].tolist())
                for place, item in zip(group.tolist(), found, strict=True):
                    items[place] = item
        return items


class _RowMap(NamedTuple):
    """Index `i` of a wrapped dataset is the row `rows[i]` of the dataset `datasets[owners[i]]`."""

    datasets: list[Any]
    owners: NDArray[np.int64]
    rows: NDArray[np.int64]


def _latent_datasets(dataset: Any) -> list[LatentDataset]:
    return [one for one in nested_datasets(dataset) if isinstance(one, LatentDataset)]


def _inner_datasets(dataset: Any) -> list[Any]:
    if hasattr(dataset, "dataset"):
        return [dataset.dataset]
    return list(getattr(dataset, "datasets", []))


def _members_of(dataset: Any) -> tuple[list[Any], NDArray[np.int64] | slice]:
    """Return the datasets that a wrapper joins, and its selection from their joined rows.

    A wrapper other than a `Subset` is assumed to keep the order of the rows if it has as many as
    all its datasets, or as the first, like a `StackDataset`. Otherwise the list is empty.
    """
    members = _inner_datasets(dataset)
    if isinstance(dataset, LatentSubset):
        return [], slice(None)  # A `LatentSubset` has its own `shapes` and `locate`.
    if isinstance(dataset, Subset):
        return members, np.asarray(dataset.indices, np.int64)
    for joined in (members, members[:1]):
        if sum(map(length_hint, joined)) == length_hint(dataset):
            return joined, slice(None)
    return [], slice(None)


def _map_rows(dataset: Any, through_any_wrapper: bool) -> _RowMap:
    if through_any_wrapper and isinstance(dataset, LatentSubset):
        return _RowMap(dataset.datasets, *dataset.locate())
    members, selection = _members_of(dataset)
    if not members or not (through_any_wrapper or type(dataset) in _TRANSPARENT_WRAPPERS):
        return _RowMap([dataset], np.zeros(len(dataset), np.int64), np.arange(len(dataset)))
    datasets: list[Any] = []
    owners, rows = [], []
    for member in members:
        inner = _map_rows(member, through_any_wrapper)
        owners.append(inner.owners + len(datasets))
        rows.append(inner.rows)
        datasets += inner.datasets
    return _RowMap(datasets, np.concatenate(owners)[selection], np.concatenate(rows)[selection])


def _size_numbers(dataset: Any) -> NDArray[np.int64] | None:
    """Return a number for each index's height and width, or None if no store has buckets."""
    members, selection = _members_of(dataset)
    if not members:
        return dataset.shapes() if getattr(dataset, "has_buckets", False) else None
    found = [_size_numbers(member) for member in members]
    if all(numbers is None for numbers in found):
        return None
    filled = []
    for member, numbers in zip(members, found, strict=True):
        if numbers is None:  # A store of squares is joined to one with buckets.
            numbers = member.shapes() if hasattr(member, "shapes") else np.zeros(len(member), "i8")
        filled.append(numbers)
    return np.concatenate(filled)[selection]


def _layout_numbers(dataset: Any) -> NDArray[np.int64] | None:
    """Return a number for the layout of each index's store, or None if all have the same."""
    if len(_latent_datasets(dataset)) < 2:
        return None
    datasets, owners, _ = _map_rows(dataset, through_any_wrapper=True)
    if not all(isinstance(one, LatentDataset) for one in datasets):
        return None
    layouts = [one.layout() for one in datasets]
    numbers = np.array([layouts.index(layout) for layout in layouts], np.int64)[owners]
    return numbers if len(np.unique(numbers)) > 1 else None


def _reads_batches(dataset: Any) -> bool:
    """Return whether the dataset is known to read exactly the rows that it is given, in order."""
    return isinstance(dataset, LatentDataset | LatentSubset) and dataset.has_plain_items


def _earlier_occurrences(values: NDArray[np.integer]) -> NDArray[np.int64]:
    """Count how often each value has occurred before: [7, 3, 7] gives [0, 0, 1]."""
    ordered = np.sort(values)
    if (ordered[1:] != ordered[:-1]).all():
        return np.zeros(len(values), np.int64)  # Zeros take no memory until they are written.
    by_value = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[by_value] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts
