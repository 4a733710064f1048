"""`LatentDataset` checks a user's options, and turns a store's rows into items with them."""

import copy
import operator
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.errors import get_logger
from latent_assets.statistics import ChannelStats
from latent_assets.store import NORMALIZATIONS, Normalize, Store, open_store
from latent_assets.training.collation import Batch
from latent_assets.training.columns import Columns, choose_columns, require_one_of
from latent_assets.training.latents import Latents, latent_transform
from latent_assets.training.metadata import SampleMetadata
from latent_assets.training.reading import read_batches
from latent_assets.training.repeats import Repeats
from latent_assets.training.selection import SelectableDataset
from latent_assets.training.store_reader import SeededReader, StoreReader
from latent_assets.training.subsets import LatentSubset

logger = get_logger(__name__)

Captions = Literal["draw", "first"]


class LatentDataset(SelectableDataset):
    """This torch dataset has an item for each stored sample. docs/reading.md lists the fields.

    Item n is row n of the store. If rows have repeats, the further repeats follow as items of their
    own, so the dataset's length is that of an epoch. An index is a number, a key or a slice. A
    slice, `select` and `split` give subsets.

    The noise, the orientation, the caption and the window depend only on the seed, the epoch, the
    key and the repeat. Under a `LatentLoader`, they also differ between two draws of one item.

    Args:
        store: The store's path or URL, or an open `Store`.
        normalize: "model" scales the latents as the VAE's own pipeline does, "channel" gives each
            channel a mean of 0 and a standard deviation of `target_std`, and "none" leaves them.
        seed: The seed of the noise, the flips, the windows, and the choice and dropout of captions.
        view: The name of one of the recipe's `views`. The default is the recipe's own `image`.
        latents: "sample" draws from the posterior, "mean" gives its mean, and "moments" gives the
            stored mean and log-variance. A tokenizer's codes come as int64, and are never scaled.
        target_std: The standard deviation for `normalize="channel"`. The default is 1.
        columns: The columns to read, such as `["moments", "text/t5"]`. The default is all.
        flip: Whether to mirror half of the items, if the store has mirrored columns.
        window: The number of latent steps to take from each audio clip. The default is all.
        caption_dropout: The share of the items, from 0 to 1, that get the empty caption.
        captions: "draw" gives each item one of its row's captions at random, and "first" the first.
        repeats: Whether a row has as many items as the store says, and not one.
        snapshot: The number of an earlier snapshot. The default is the published one.
        cache_dir: A folder on a local disk that keeps what is read from S3, for all workers.
        cache_size: The most that the cache may hold, in bytes or as a text such as "200GB".

    Raises:
        StoreError: The store has no such snapshot or view, or does not know the VAE's scale.
        ValueError: An option is unknown, or does not suit the store.

    Example:
        >>> dataset = LatentDataset("train.zarr", normalize="channel")
        >>> dataset[0]["latents"].shape
        torch.Size([4, 32, 32])
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        normalize: Normalize = "model",
        seed: int = 0,
        *,
        view: str | None = None,
        latents: Latents = "sample",
        target_std: float | None = None,
        columns: Collection[str] | None = None,
        flip: bool = True,
        window: int | None = None,
        caption_dropout: float = 0.0,
        captions: Captions = "draw",
        repeats: bool = True,
        snapshot: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        require_one_of("normalize", normalize, NORMALIZATIONS)
        require_one_of("latents", latents, get_args(Latents))
        require_one_of("captions", captions, get_args(Captions))
        if not 0 <= caption_dropout <= 1:
            raise ValueError(
                f"caption_dropout is {caption_dropout!r}, but takes a share from 0 to 1."
            )
        if not isinstance(store, Store):
            store = open_store(store, snapshot, cache_dir=cache_dir, cache_size=cache_size)
        elif snapshot not in (None, store.version) or (cache_dir, cache_size) != (None, None):
            raise ValueError(
                f"{store.path} is already open at snapshot {store.version}, so `snapshot`, "
                "`cache_dir` and `cache_size` would have no effect. Give them to `open_store`."
            )
        if view is not None:
            store = store.view(view)
        self.store, self.seed, self._normalize = store, int(seed), normalize
        chosen = choose_columns(store, columns, flip)
        is_audio = chosen.is_audio
        if window is not None and not (is_audio and isinstance(window, int) and window > 0):
            raise ValueError(f"window is {window!r}, but takes a number of steps, for audio only.")
        if caption_dropout:
            _require_embeddings_without_controls(chosen)
        transform = latent_transform(store, latents, normalize, target_std)
        metadata = SampleMetadata(store, is_audio)
        self.store_reader = StoreReader(
            store=store,
            metadata=metadata,
            repeats=Repeats(len(store), metadata.repeats if repeats else None),
            columns=chosen,
            transform=transform,
            statistics={role: store.stats(n) for role, n in chosen.statistics_names(store).items()},
            labels=metadata.labels,
            classes=store.classes,
            window=window,
            caption_dropout=caption_dropout,
            draws_captions=captions == "draw" and metadata.has_further_captions,
            epoch=torch.zeros((), dtype=torch.int64).share_memory_(),  # type: ignore[no-untyped-call]
        )
        self.has_buckets = metadata.has_buckets or bool(self.store_reader.further_sizes)

    def __init_subclass__(cls) -> None:
        # A DataLoader prefers `__getitems__`, and would bypass the subclass's own `__getitem__`.
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A plain copy of the tensor is no longer shared.
        self.store_reader.epoch.share_memory_()  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        columns = [role for role in self.store_reader.columns.by_role if "text_pooled/" not in role]
        view = f", view={self.store.view_name!r}" if self.store.view_name else ""
        items = f", items={len(self)}" if len(self) != len(self.store) else ""
        return (
            f"{type(self).__name__}({str(self.store.path)!r}{view}, snapshot={self.store.version}, "
            f"samples={len(self.store)}{items}, columns={columns}, normalize={self._normalize!r})"
        )

    def __len__(self) -> int:
        return self.store_reader.repeats.items

    def set_epoch(self, epoch: int) -> None:
        """Set the noise's epoch, as `ResumableSampler` does. `LatentLoader` uses its own epoch."""
        self.store_reader.epoch.fill_(epoch)

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        """Scale a VAE's latents as the items are scaled, for a sample or a batch on any device."""
        return self.store_reader.transform.normalize(latents)

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        """Undo `normalize`, which gives the latents that the VAE's decoder takes."""
        return self.store_reader.transform.denormalize(latents)

    def sample(
        self, moments: torch.Tensor, generator: torch.Generator | None = None
    ) -> torch.Tensor:
        """Draw normalised float32 latents from `moments`, on their device, with torch's noise."""
        return self.store_reader.transform.sample(moments, generator)

    def empty_text(self, name: str) -> dict[str, torch.Tensor]:
        """Return an encoder's `text`, `text_mask` and any `text_pooled` for the empty caption."""
        require_one_of("name", name, self.store.text_names)
        reader = self.store_reader
        if name not in reader.columns.names("text"):
            reader = replace(reader, columns=choose_columns(self.store, None, flip=False))
        if reader.columns.by_role[f"text/{name}"].sees_controls:
            logger.warning(
                "The text encoder %s sees control images, but its empty caption was encoded "
                "without any. For an edit pipeline's negative prompt, encode it with the images.",
                name,
            )
        return reader.read_text(name, None)

    def stats(self, name: str = "latents") -> ChannelStats:
        """Return the statistics of the unscaled `latents`, or of a column that is read."""
        require_one_of("name", name, self.store_reader.statistics)
        return self.store_reader.statistics[name]

    def identity(self) -> str:
        """Return a text that is equal for two datasets with the same keys, order and noise."""
        identity = f"keys {self.store_reader.metadata.keys.digest} with seed {self.seed}"
        repeats = self.store_reader.repeats.digest
        return f"{identity} and repeats {repeats}" if repeats else identity

    def shapes(self) -> NDArray[np.int64]:
        """Return a number for each item, which is equal for items of one shape, in any dataset."""
        reader = self.store_reader
        return reader.shape_numbers()[reader.repeats.rows_of(np.arange(reader.repeats.items))]

    def layout(self) -> dict[str, object]:
        """Return what must be equal for two datasets' items to share a batch, besides a bucket."""
        return self.store_reader.layout

    @property
    def has_plain_items(self) -> bool:
        """Tell whether `read_batches` gives the items, which a subclass could have changed."""
        return type(self).__getitems__ is SelectableDataset.__getitems__

    def as_subset(self) -> LatentSubset:
        return LatentSubset([self], np.arange(len(self)))

    def with_reader(self, **changes: Any) -> Self:
        """Return a shallow copy of the dataset, with these fields of its reader changed."""
        changed = copy.copy(self)
        changed.store_reader = replace(self.store_reader, **changes)
        return changed

    def seeded_reader(self) -> SeededReader:
        return SeededReader(self.store_reader, self.seed, int(self.store_reader.epoch))

    def read_batches(self, indices: Sequence[int]) -> list[Batch]:
        count = self.store_reader.repeats.items
        if count == len(self.store):
            items = self.store.checked(indices).tolist()
        else:
            items = [_checked_item(index, count) for index in indices]
        return read_batches([self.seeded_reader()] * len(items), items)

    def _index_of(self, key: str) -> int:
        return self.store.index(key)


def _checked_item(index: int, count: int) -> int:
    """Return an index into `count` items that is not negative, or raise if it is outside them."""
    if not -count <= operator.index(index) < count:
        raise IndexError(f"{index} is outside this dataset of {count:,} items")
    return int(index) % count


def _require_embeddings_without_controls(columns: Columns) -> None:
    """Refuse to drop captions where the empty caption's embedding would also drop the controls."""
    for name in columns.names("text"):
        if columns.by_role[f"text/{name}"].sees_controls:
            raise ValueError(
                f"caption_dropout is set, but the text encoder {name} sees each row's control "
                "images, and the store has no embedding of the empty caption with those images. "
                f"Leave caption_dropout out, or leave text/{name} out of `columns`."
            )
