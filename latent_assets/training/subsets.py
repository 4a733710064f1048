"""`LatentSubset` maps the items of a subset or a mixture to the rows of its stores.

A subset is a list of whole datasets, and indices into their joined items. A subset of a subset has
the same form, and so has a mixture, so no depth of nesting slows a read.
"""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.errors import UnknownKeyError, abridge
from latent_assets.hashing import digest_bytes
from latent_assets.statistics import ChannelStats
from latent_assets.store import Store
from latent_assets.training.collation import Batch
from latent_assets.training.noise import CURRENT_DRAWS
from latent_assets.training.reading import read_batches
from latent_assets.training.selection import SelectableDataset
from latent_assets.training.weights import Weights

if TYPE_CHECKING:
    from latent_assets.training.dataset import LatentDataset


class LatentSubset(SelectableDataset):
    """A subset has some of the items of one `LatentDataset`, or of several in a mixture.

    `select`, `split`, a slice and `mix` return one. A subset has the methods of a `LatentDataset`,
    shares that dataset's keys and captions, and takes eight bytes of its own for each item.

    Args:
        datasets: The whole datasets, which must agree in their classes, columns and scaling.
        indices: Each item's number among the joined items of those datasets. All must differ.
        weights: The weights that a `LatentLoader` follows, if the mixture has any.

    Example:
        >>> subset = dataset.select(classes=["cat"])[:100]
        >>> len(subset), subset.keys[0], subset[0]["latents"].shape
        (100, 'cat/0.jpg', torch.Size([4, 32, 32]))
    """

    def __init__(
        self,
        datasets: Sequence["LatentDataset"],
        indices: NDArray[np.int64],
        weights: Weights | None = None,
    ) -> None:
        self.datasets, self.indices, self.weights = list(datasets), indices, weights
        self.has_buckets = any(one.has_buckets for one in datasets)
        self.has_plain_items = all(one.has_plain_items for one in datasets)
        self._starts = np.cumsum([0, *map(len, datasets)])

    def __repr__(self) -> str:
        stores = [store.title for store in self.stores]
        text = f"{type(self).__name__}(stores={stores}, samples={len(self)}"
        if self.weights is None:
            return f"{text})"
        return f"{text}, weights={[round(float(share), 6) for share in self.weights.shares()]})"

    def __len__(self) -> int:
        return len(self.indices)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if self.weights is not None and CURRENT_DRAWS.get() is None:
            warnings.warn(
                "This mixture has weights, but only a LatentLoader follows them, so this loader "
                "draws every sample equally often. Use LatentLoader, or leave the weights out.",
                stacklevel=2,
            )
        if self.has_plain_items:
            return super().__getitems__(indices)
        # A subclass has changed the items, in `__getitem__` or in `__getitems__`.
        owners, rows = (each.tolist() for each in self.locate(indices))
        pairs = zip(owners, rows, strict=True)
        return [read_items(self.datasets[owner], [row])[0] for owner, row in pairs]

    @property
    def stores(self) -> list[Store]:
        """Return the whole stores, including their rows that are not in the subset."""
        distinct = {(one.store.title, one.store.version): one.store for one in self.datasets}
        return list(distinct.values())

    @property
    def store(self) -> Store:
        """Return the whole store. A mixture of several has `stores` instead."""
        first, *others = self.stores
        if others:
            raise AttributeError(f"this mixture has {1 + len(others)} stores. Use `stores`.")
        return first

    def set_epoch(self, epoch: int) -> None:
        """Set the noise's epoch, which a subset shares with the datasets that it came from."""
        for dataset in self.datasets:
            dataset.set_epoch(epoch)

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        """Scale a VAE's latents as the items are scaled, for a sample or a batch on any device."""
        return self.datasets[0].normalize(latents)

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        """Undo `normalize`, which gives the latents that the VAE's decoder takes."""
        return self.datasets[0].denormalize(latents)

    def sample(
        self, moments: torch.Tensor, generator: torch.Generator | None = None
    ) -> torch.Tensor:
        """Draw normalised float32 latents from `moments`, on their device, with torch's noise."""
        return self.datasets[0].sample(moments, generator)

    def empty_text(self, name: str) -> dict[str, torch.Tensor]:
        """Return an encoder's `text`, `text_mask` and any `text_pooled` for the empty caption."""
        return self.datasets[0].empty_text(name)

    def stats(self, name: str = "latents") -> ChannelStats:
        """Return the statistics of the whole store or mixture that the subset was taken from."""
        return self.datasets[0].stats(name)

    def identity(self) -> str:
        """Return a text that is equal for two subsets with the same rows of their datasets."""
        return f"subset {digest_bytes(self.indices.tobytes())}"

    def as_subset(self) -> "LatentSubset":
        return self

    def take(self, chosen: NDArray[np.bool_] | slice) -> "LatentSubset":
        weights = None if self.weights is None else self.weights.take(chosen)
        # A slice is copied, so that a short one does not keep all the indices in memory.
        return LatentSubset(self.datasets, self.indices[chosen].copy(), weights)

    @property
    def earlier_splits(self) -> int:
        """Return one count for all parts of a mixture, so that a key in two parts has one side."""
        return max(dataset.store_reader.earlier_splits for dataset in self.datasets)

    def counting_a_split(self) -> "LatentSubset":
        """Return the same items, for which the next `split` hashes the keys in another way."""
        count = self.earlier_splits + 1
        datasets = [dataset.with_reader(earlier_splits=count) for dataset in self.datasets]
        return LatentSubset(datasets, self.indices, self.weights)

    def locate(
        self, indices: Sequence[int] | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the place in `datasets` and the index there, for these items or for all."""
        joined = self.indices if indices is None else self._joined_rows(indices)
        owners = self._starts[1:].searchsorted(joined, "right")
        return owners, joined - self._starts[owners]

    def runs(self) -> list[tuple["LatentDataset", NDArray[np.int64]]]:
        """Return the items in order, as runs of rows that are from one dataset's store."""
        owners, indices = self.locate()
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        datasets = (self.datasets[owner] for owner in owners[starts].tolist())
        pairs = zip(datasets, np.split(indices, starts)[1:], strict=True)
        return [(dataset, dataset.store_reader.repeats.rows_of(run)) for dataset, run in pairs]

    def has_keys(self, keys: Iterable[str]) -> NDArray[np.bool_]:
        """Return which items have one of these keys, and raise if a key belongs to no item."""
        mask = np.zeros(len(self), bool)
        mask[self._find(list(keys))] = True
        return mask

    def shapes(self) -> NDArray[np.int64]:
        """Return a number for each item, which is equal for items of one shape, in any dataset."""
        distinct = {dataset.store_reader.metadata: dataset for dataset in self.datasets}
        # Item n of a whole dataset is row n of its store.
        shapes = {metadata: dataset.shapes() for metadata, dataset in distinct.items()}
        runs = [shapes[dataset.store_reader.metadata][rows] for dataset, rows in self.runs()]
        return np.concatenate([np.empty(0, np.int64), *runs])

    def read_batches(self, indices: Sequence[int]) -> list[Batch]:
        owners, items = (each.tolist() for each in self.locate(indices))
        readers = {owner: self.datasets[owner].seeded_reader() for owner in set(owners)}
        return read_batches([readers[owner] for owner in owners], items)

    def _read_item(self, index: int) -> dict[str, Any]:
        # A subclass's own `__getitem__` expects an index into the whole dataset.
        owners, rows = self.locate([index])
        return self.datasets[owners.item()][int(rows.item())]

    def _joined_rows(self, indices: Sequence[int]) -> NDArray[np.int64]:
        try:
            return self.indices[np.asarray(indices) if len(indices) else slice(0)]
        except IndexError:
            outside = [index for index in indices if index not in range(-len(self), len(self))]
            if not outside:
                raise
            raise IndexError(
                f"{outside[0]} is outside this subset of {len(self):,} items"
            ) from None

    def _index_of(self, key: str) -> int:
        found = self._find([key]).tolist()
        owners, _ = self.locate(found)
        paths = list(dict.fromkeys(self.datasets[owner].store.title for owner in owners))
        if len(paths) > 1:
            raise ValueError(
                f"the key {key!r} is in several stores of this mixture: {abridge(paths)}. Look it "
                "up in one of the datasets, or get all its items with select(keys=[key])."
            )
        return int(found[0])

    def _find(self, keys: list[str]) -> NDArray[np.int64]:
        """Return the items that have one of these keys, and raise if a key belongs to no item."""
        if keys and not len(self):
            raise UnknownKeyError(keys[0], partial(self._explain_unknown, keys))
        stores = {dataset.store for dataset in self.datasets}
        rows_in = {store: np.array([_row_of(k, store) for k in keys], np.int64) for store in stores}
        found, is_known = [np.empty(0, np.int64)], np.zeros(len(keys), bool)
        for dataset, start in zip(self.datasets, self._starts[:-1], strict=True):
            rows = rows_in[dataset.store]
            in_store = np.flatnonzero(rows >= 0)
            wanted, places_in_rows = dataset.store_reader.repeats.items_of(rows[in_store])
            places = self.indices.searchsorted(start + wanted, sorter=self._ascending)
            items = self._ascending.take(places, mode="clip")
            is_here = self.indices[items] == start + wanted
            found.append(items[is_here])
            is_known[in_store[places_in_rows[is_here]]] = True
        if unknown := list(compress(keys, ~is_known)):
            raise UnknownKeyError(unknown[0], partial(self._explain_unknown, unknown))
        return np.concatenate(found)

    @cached_property
    def _ascending(self) -> NDArray[np.int64]:
        return np.argsort(self.indices, kind="stable")

    def _explain_unknown(self, keys: list[str]) -> str:
        reasons = []
        for store in self.stores:
            try:
                store.index(keys[0])
            except UnknownKeyError as error:
                reasons.append(str(error))
            else:
                reasons = [f"the key {keys[0]!r} is in {store.path}, but not in this subset."]
                break
        if len(keys) > 1:
            reasons.append(
                f"In all, {len(keys):,} of the keys are unknown. To leave those out, select "
                "`set(keys) & set(dataset.keys)`."
            )
        return " ".join(reasons)


def _row_of(key: str, store: Store) -> int:
    """Return the key's row, or -1 if the store has none."""
    try:
        return store.index(key)
    except UnknownKeyError:
        return -1


def read_items(dataset: Any, indices: list[int]) -> list[Any]:
    """Read any dataset's items as a DataLoader does, which prefers `__getitems__`."""
    read_batch = getattr(dataset, "__getitems__", None)
    return list(read_batch(indices)) if read_batch else [dataset[index] for index in indices]
